"""SwiGLU's activation: the op, its inputs and its backends."""

import itertools
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.ops.activations.silu_and_mul_host import accepts, gradient, run
from opbench.ops.common.arguments import is_trained, require_floating, require_sizes, widened
from opbench.ops.common.backends import (
    refuse_create_graph,
    register_backends,
    register_liger,
    register_native,
    too_wide_for_liger,
)
from opbench.ops.common.batching import batch_first, fold_rows
from opbench.ops.common.layout import contiguous_copy


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 256, packed: bool = False
) -> tuple[Tensor, ...]:
    """`cols` is the width of the result."""
    require_floating(dtype)
    require_sizes(rows=rows, cols=cols)
    widths = (2 * cols,) if packed else (cols, cols)
    return tuple(torch.randn(rows, width, dtype=dtype, device=device) for width in widths)


def _results(gate: Tensor, up: Tensor | None) -> int:
    return gate.numel() // 2 if up is None else gate.numel()


def flops(gate: Tensor, up: Tensor | None = None) -> int:
    return 5 * _results(gate, up)


def bytes_moved(gate: Tensor, up: Tensor | None = None) -> int:
    return 3 * _results(gate, up) * gate.element_size()


@op(
    inputs=inputs,
    variants={"packed": [False, True]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="silu_and_mul",
)
def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. With one argument, its last dimension holds the gate and then `up`."""
    _require_matching(gate.shape, None if up is None else up.shape)
    if up is None:
        half = gate.shape[-1] // 2
        gate, up = gate.split((half, half), dim=-1)
    result = functional.silu(widened(gate)) * widened(up)
    return result.to(torch.promote_types(gate.dtype, up.dtype))


def _require_matching(gate: Size, up: Size | None) -> None:
    if up is None:
        if len(gate) == 0 or gate[-1] % 2:
            raise ValueError(f"a packed input needs an even last dimension, not the shape {tuple(gate)}")
    elif gate != up:
        raise ValueError(f"gate {tuple(gate)} and up {tuple(up)} must have the same shape")


@silu_and_mul.register_batch_rule
def _batched(info: Any, in_dims: Any, gate: Tensor, up: Tensor | None) -> tuple[Tensor, int]:
    gate = batch_first(gate, in_dims[0], info.batch_size)
    up = None if up is None else batch_first(up, in_dims[1], info.batch_size)
    _require_matching(gate.shape[1:], None if up is None else up.shape[1:])
    result = silu_and_mul(fold_rows(gate), None if up is None else fold_rows(up))
    return result.reshape(*gate.shape[:-1], result.shape[-1]), 0


def _native(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.split([gate.shape[-1] // 2] * 2, dim=-1)
    return functional.silu(gate) * up


_LIGER_CALLS = {"LigerSiLUMulFunction": "a b", "swiglu.LigerFusedGateUpSiLUMulFunction": "y in_place"}


def _liger(liger: Any, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return liger.swiglu.LigerFusedGateUpSiLUMulFunction.apply(gate, False)
    if not is_trained(gate, up):
        return liger.LigerSiLUMulFunction.apply(gate, up)
    result = liger.LigerSiLUMulFunction.apply(contiguous_copy(gate), contiguous_copy(up))
    passes = itertools.count()

    def refuse_a_second_pass(upstream: Any) -> None:
        refuse_create_graph()
        if next(passes):
            raise RuntimeError(
                "Liger's SwiGLU writes its gradients over its inputs, so backward can run only once"
            )

    result.grad_fn.register_prehook(refuse_a_second_pass)
    return result


register_backends(silu_and_mul, "silu_and_mul", run, accepts, gradient)
register_liger(silu_and_mul, _liger, accepts, too_wide_for_liger, calls=_LIGER_CALLS)
register_native(silu_and_mul, _native, accepts)
