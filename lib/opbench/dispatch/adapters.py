"""A backend's execution transform and gradient rule, wrapped around its kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opbench._compat.trees import pytree
from opbench.dispatch.backend import needs_gradient
from opbench.dispatch.runners import Kernel
from opbench.dispatch.signatures import bind, conform, signature_of


@dataclass(frozen=True)
class Transformed:
    kernel: Kernel
    transform: Callable[..., tuple[Any, ...]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        adapted = self.transform(*args, **kwargs)
        if not isinstance(adapted, tuple):
            raise TypeError(
                f"a transform returns the kernel's arguments as a tuple, not {type(adapted).__name__}"
            )
        return self.kernel(*adapted)


class GradientRule:
    """`rule(upstream, *args)`, which also gets the op's `result` if it has a keyword of that name."""

    def __init__(self, rule: Callable[..., Any], reference: Signature | None, what: str) -> None:
        own = signature_of(rule)
        result = own.parameters.get("result") if own else None
        self.wants_result = result is not None and result.kind is Parameter.KEYWORD_ONLY
        self.reference, self.what = reference, what
        self.rule = conform(rule, self._expected(), what)

    def _expected(self) -> Signature | None:
        if self.reference is None or {"upstream", "result"} & set(self.reference.parameters):
            return None
        parameters = [Parameter("upstream", Parameter.POSITIONAL_ONLY), *self.reference.parameters.values()]
        if self.wants_result:
            parameters.append(Parameter("result", Parameter.KEYWORD_ONLY))
        return Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    def __call__(self, upstream: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> list[Any]:
        """A gradient or None for each leaf of `(args, kwargs)`."""
        found = self.rule(upstream, *args, **kwargs, **({"result": result} if self.wants_result else {}))
        found = found if isinstance(found, tuple) else (found,)
        values = (*args, *kwargs.values())
        if len(found) > len(values):
            raise TypeError(f"{self.what} returned {len(found)} gradients for {len(values)} arguments")
        gradients = []
        for index, value in enumerate(values):
            leaves = pytree.tree_leaves(value)
            if index < len(found) and found[index] is not None:
                gradients += pytree.tree_leaves(found[index])
            elif index >= len(found) and any(getattr(leaf, "requires_grad", False) for leaf in leaves):
                raise TypeError(f"{self.what} returned no gradient for argument {index + 1}, which needs one")
            else:
                gradients += [None] * len(leaves)
        return gradients


@dataclass(frozen=True)
class Differentiable:
    kernel: Kernel
    gradient: GradientRule

    @property
    def gradient_rule(self) -> Callable[..., Any] | None:
        """What a compiled backward pass calls, so as not to repeat the forward one."""
        return None if self.gradient.wants_result else self.gradient.rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not needs_gradient((args, kwargs)):
            return self.kernel(*args, **kwargs)
        if self.gradient.reference is not None:
            args, kwargs = bind(self.gradient.reference, args, kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        call = _Call(self, structure)
        outputs = _ByRule.apply(call, *leaves)
        return pytree.tree_unflatten(outputs, call.outputs)


@dataclass
class _Call:
    owner: Differentiable
    inputs: Any
    outputs: Any = None


class _ByRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *leaves: Any) -> tuple[Any, ...]:
        args, kwargs = pytree.tree_unflatten(leaves, call.inputs)
        outputs, call.outputs = pytree.tree_flatten(call.owner.kernel(*args, **kwargs))
        kept = [*leaves, *outputs] if call.owner.gradient.wants_result else leaves
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))
        ctx.call, ctx.others = call, [None if isinstance(value, Tensor) else value for value in kept]
        return tuple(outputs)

    @staticmethod
    @once_differentiable  # the rule may call kernels that autograd cannot see into
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        call, count = ctx.call, ctx.call.inputs.num_leaves
        kept = [a if a is not None else b for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
        args, kwargs = pytree.tree_unflatten(kept[:count], call.inputs)
        result = pytree.tree_unflatten(kept[count:], call.outputs) if kept[count:] else None
        upstream = pytree.tree_unflatten(upstream, call.outputs)
        return None, *call.owner.gradient(upstream, args, kwargs, result)
