"""Joins a kernel and its gradient rule. The one rule serves eager autograd and the backward operator."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch.backend import needs_gradient
from opbench.dispatch.runners import Kernel
from opbench.dispatch.signatures import bind, conform, defaults_by_count, signature_of
from opbench.dispatch.torch_library.calls import Call
from opbench.dispatch.torch_library.gradient_node import GradientNode
from opbench.dispatch.torch_library.inference import is_pure
from opbench.dispatch.torch_state import LEAF_TYPES, SCALAR_TYPES
from opbench.tensors import tensors_in


class Differentiable:
    """A kernel that autograd differentiates by a gradient rule. `register(gradient=...)` makes one.

    Second derivatives and batched upstream gradients, which no kernel takes, come from `reference`.
    `gradient` and `training_kernel` are those of `register`.
    """

    def __init__(
        self,
        kernel: Kernel,
        gradient: Callable[..., Any],
        reference: Kernel,
        training_kernel: Kernel | None = None,
        what: str = "a kernel",
    ) -> None:
        self._given = kernel, gradient, reference, training_kernel, what
        self.kernel, self._signature = kernel, signature_of(reference)
        self._defaults = defaults_by_count(self._signature)
        own = signature_of(gradient)
        result = own.parameters.get("result") if own else None
        self.wants_result = result is not None and result.kind is Parameter.KEYWORD_ONLY
        if training_kernel is not None:
            expected = _extended(self._signature, "ctx", [])
            training_kernel = conform(training_kernel, expected, f"the training kernel of {what}", bound=True)
        expected = _extended(self._signature, "upstream", ["result"] * self.wants_result)
        what = f"the gradient rule of {what}"
        self._node = GradientNode(
            getattr(reference, "__name__", "op"),
            what,
            kernel,
            training_kernel,
            conform(gradient, expected, what, bound=True),
            self.wants_result,
            reference,
            functools.partial(_can_use, reference, self.wants_result),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return self.for_call(args, kwargs)(*args, **kwargs)
        for value in args:  # the usual arguments of inference are settled without a further call
            if value.requires_grad if type(value) is Tensor else type(value) not in SCALAR_TYPES:
                return self._record(*args) if needs_gradient(args) else self.kernel(*args)
        return self.kernel(*args)

    def for_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Kernel:
        """Return the shortest path for calls with these types of argument that need these gradients."""
        if not needs_gradient((*args, *kwargs.values())):
            return self.kernel
        is_whole = not kwargs and self._defaults.get(len(args)) == ()
        if not (is_whole and all(map(_is_leaf, args))):
            return self._record
        returns_tensor = getattr(self._node.reference, "__annotations__", {}).get("return") is Tensor
        return self._node.apply if returns_tensor else self._node.run

    def _record(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (defaults := self._defaults.get(len(args))) is not None:
            args += defaults
        elif self._signature is not None:
            args, kwargs = bind(self._signature, args, kwargs)
        if not kwargs and (LEAF_TYPES.issuperset(map(type, args)) or all(map(_is_leaf, args))):
            return self._node.run(*args)
        leaves, tree = pytree.tree_flatten((args, kwargs))  # which costs more than a small kernel
        return self._node_of_leaves.run(tree, *leaves)

    def gradients(self, upstream: Any, call: Call) -> list[Tensor | None]:
        """Apply the rule to a call's own arguments. Returns a gradient or None for each of its tensors."""
        leaves, tree = pytree.tree_flatten((call.args, dict(call.kwargs)))
        found = self._node_of_leaves.rule(upstream, tree, *leaves)[1:]
        return [gradient for leaf, gradient in zip(leaves, found, strict=True) if isinstance(leaf, Tensor)]

    @functools.cached_property
    def _node_of_leaves(self) -> GradientNode:
        """The node for nested arguments. It takes their tree, and then their leaves."""
        node = self._node

        def training_kernel(ctx: Any, tree: Any, *leaves: Any) -> Any:
            args, kwargs = pytree.tree_unflatten(leaves, tree)
            result, saved = node.training_kernel(ctx, *args, **kwargs)  # type: ignore[misc]
            return result, (tree, *pytree.tree_leaves((saved[: len(args)], kwargs)), *saved[len(args) :])

        def rule(upstream: Any, tree: Any, *saved: Any, **result: Any) -> Any:
            args, kwargs = pytree.tree_unflatten(saved[: tree.num_leaves], tree)
            found = node.rule(upstream, *args, *saved[tree.num_leaves :], **kwargs, **result)
            values, flat = (*args, *kwargs.values()), [None]
            needed = [any(tensor.requires_grad for tensor in tensors_in(value)) for value in values]
            for value, gradient in zip(values, node.checked(found, needed), strict=True):
                leaves = pytree.tree_leaves(value if gradient is None else gradient)
                flat += [None] * len(leaves) if gradient is None else leaves
            return tuple(flat)

        return replace(
            node,
            kernel=functools.partial(_on_leaves, node.kernel),
            training_kernel=node.training_kernel and training_kernel,
            rule=rule,
            reference=functools.partial(_on_leaves, node.reference),
            can_use_reference=functools.partial(_on_leaves, node.can_use_reference),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given


def _on_leaves(function: Callable[..., Any], tree: Any, *leaves: Any) -> Any:
    args, kwargs = pytree.tree_unflatten(leaves, tree)
    return function(*args, **kwargs)


def _can_use(reference: Kernel, wants_result: bool, /, *args: Any, **kwargs: Any) -> bool:
    """Whether the reference gives the result again. An executor's own operator and a random op do not."""
    if hasattr(reference, "shapes_only"):
        return False
    return not wants_result or is_pure(reference, Call(args, kwargs))


def _is_leaf(value: Any) -> bool:
    return type(value) in LEAF_TYPES or (
        type(value) in (list, tuple) and SCALAR_TYPES.issuperset(map(type, value))
    )


def _extended(signature: Signature | None, first: str, keywords: list[str]) -> Signature | None:
    """Return `signature` with a further first parameter and keywords. None if it has one of those names."""
    if signature is None or {first, "result"} & set(signature.parameters):
        return None
    parameters = [Parameter(first, Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in keywords]
    return Signature(sorted(parameters, key=lambda parameter: parameter.kind))
