"""An operator's vmap kernel: unwraps the arguments, calls the op's batch rule and wraps its results."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from opbench._compat import dispatcher
from opbench._compat.trees import pytree
from opbench.dispatch.backend import Declined
from opbench.dispatch.interface import Op
from opbench.dispatch.torch_library.base_operator import BaseOperator
from opbench.dispatch.torch_library.calls import Call, tensors_of
from opbench.dispatch.torch_library.schema import Schema, UnsupportedSchema, unpack

_in_rule: ContextVar[tuple[Op, str | None] | None] = ContextVar("in_rule", default=None)


def require_batchable(schema: Schema) -> None:
    if not any(parameter.holds_tensors for parameter in schema.parameters):
        raise UnsupportedSchema("it takes no tensor, so nothing can be batched")
    for parameter in schema.parameters:
        if parameter.keyword_only and parameter.holds_tensors:
            raise UnsupportedSchema(
                f"the tensor {parameter.name!r} is keyword-only, and in_dims covers positional arguments"
            )


def require_signature(rule: Callable[..., Any], schema: Schema, name: str) -> None:
    positional = ["info", "in_dims", *(p.name for p in schema.parameters if not p.keyword_only)]
    named = [p.name for p in schema.parameters if p.keyword_only]
    try:
        inspect.signature(rule).bind(*positional, **dict.fromkeys(named))
    except TypeError as error:
        expected = ", ".join([*positional, "*", *named] if named else positional)
        raise TypeError(f"the batch rule of {name} must take ({expected}): {error}") from None


def vmapped_op(proxy: Op) -> tuple[Any, str | None]:
    """Return the op that serves a call of `proxy`, and the backend that was named, if any.

    A rule calls its op by a global name. That call belongs to the copy, and the backend, that was vmapped.
    """
    vmapped = _in_rule.get()
    return vmapped if vmapped and vmapped[0]._pytorch_fallback == proxy._pytorch_fallback else (proxy, None)


def batched(operator: BaseOperator, call: Call, straight_through: Callable[[], Any]) -> list[Tensor]:
    """Serve a call at the innermost level of vmap. Returns the operator's results."""
    layer = dispatcher.innermost_transform()
    batched_key = dispatcher.DispatchKeySet(dispatcher.DispatchKey.FuncTorchBatched)
    unwrapped = [dispatcher.unwrap_batched(tensor, layer.level()) for tensor in call.tensors]
    if all(dim is None for _, dim in unwrapped):
        with dispatcher.excluding_keys(batched_key):
            return unpack(straight_through())
    proxy, rule = operator.proxy, operator.proxy.spec.batch_rule
    if rule is None:
        if call.backend is not None:
            raise Declined(f"backend {call.backend!r} of {proxy.name} declined: the op has no batch rule")
        return operator.by_reference(call)
    require_batchable(operator.schema)
    in_dims = _in_dims(operator, call, [dim for _, dim in unwrapped])
    info = dispatcher.VmapInfo(layer.batch_size(), layer.randomness())
    token = _in_rule.set((proxy, call.backend))
    try:
        with dispatcher.excluding_keys(batched_key):
            answer = call.with_tensors(tensor for tensor, _ in unwrapped).run(rule, info, in_dims)
    finally:
        _in_rule.reset(token)
    return [
        result if dim is None else dispatcher.add_batch_dim(result, dim, layer.level())
        for result, dim in _results(operator, answer, info.batch_size)
    ]


def _in_dims(operator: BaseOperator, call: Call, dims: list[int | None]) -> tuple[Any, ...]:
    in_dims = []
    for parameter, value, dim in zip(
        operator.schema.parameters, call.args, call.with_tensors(dims).args, strict=False
    ):
        batched = sum(leaf is not None for leaf in pytree.tree_leaves(dim)) if parameter.mutated else None
        if batched not in (None, len(tensors_of(value))):
            raise RuntimeError(
                f"vmap: {operator.proxy.name} changes {parameter.name!r} in place, "
                "so that must be batched whenever another argument is"
            )
        in_dims.append(dim if parameter.holds_tensors else None)
    return tuple(in_dims)


def _results(operator: BaseOperator, answer: Any, batch_size: int) -> list[tuple[Tensor, int | None]]:
    """The new tensors in a rule's answer, each with its batch dimension."""
    what, results = f"the batch rule of {operator.proxy.name}", operator.schema.results
    if results.type == "()":
        return []
    if not isinstance(answer, tuple) or len(answer) != 2 or pytree.tree_any(torch.is_tensor, answer[1]):
        raise TypeError(f"{what} must return (result, out_dims)")
    leaves, dims = pytree.tree_leaves(answer[0]), pytree.tree_leaves(answer[1])
    if answer[1] is None or isinstance(answer[1], int):
        dims *= len(leaves)
    if results.count not in (None, len(leaves)):
        raise TypeError(f"{what} returned {len(leaves)} results, and the op has {results.count}")
    if len(dims) != len(leaves):
        raise TypeError(f"{what} returned {len(dims)} out_dims for {len(leaves)} results")
    pairs = results.new(list(zip(leaves, dims, strict=True)))
    for result, dim in pairs:
        if not isinstance(result, Tensor):
            raise TypeError(f"{what} returned a {type(result).__name__} in place of a tensor")
        if dim is not None and not (-result.ndim <= dim < result.ndim and result.shape[dim] == batch_size):
            raise ValueError(
                f"{what} puts the batch of {batch_size} in dimension {dim} of a result "
                f"whose shape is {tuple(result.shape)}"
            )
    return [(result, None if dim is None else dim % result.ndim) for result, dim in pairs]
