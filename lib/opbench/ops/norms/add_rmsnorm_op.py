"""A residual connection and the RMSNorm after it: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Size, Tensor

from opbench.dispatch import REFERENCE, op
from opbench.ops.common.backends import register_backends
from opbench.ops.common.batching import batch_first, fold_rows
from opbench.ops.norms import add_rmsnorm_fused, norm_fused, rmsnorm_op
from opbench.ops.norms.rmsnorm_op import norm_of_batch, rmsnorm


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 256, float32_weight: bool = False
) -> tuple[Tensor, Tensor, Tensor, float]:
    x, weight, eps = rmsnorm_op.inputs(dtype, device, rows, cols, float32_weight)
    return torch.randn_like(x), x, weight, eps


def flops(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> int:
    return 5 * x.numel()


def bytes_moved(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> int:
    return 4 * x.nbytes + weight.nbytes


@op(
    inputs=inputs,
    variants={"float32_weight": [False, True]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="add_rmsnorm",
)
def add_rmsnorm(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`residual + x`, and the `rmsnorm` of that sum once it is rounded."""
    _require_matching(residual.shape, x.shape)
    total = residual + x
    return total, rmsnorm.call_with_backend(REFERENCE, total, weight, eps)


def _require_matching(residual: Size, x: Size) -> None:
    if residual != x:
        raise ValueError(f"residual {tuple(residual)} and x {tuple(x)} must have the same shape")


@add_rmsnorm.register_batch_rule
def _batched(
    info: Any, in_dims: Any, residual: Tensor, x: Tensor, weight: Tensor, eps: Any
) -> tuple[tuple[Tensor, Tensor], int]:
    size = info.batch_size
    residual, x = batch_first(residual, in_dims[0], size), batch_first(x, in_dims[1], size)
    _require_matching(residual.shape[1:], x.shape[1:])
    if in_dims[2] is None and not isinstance(eps, Tensor) and x.ndim > 1:
        total, normed = add_rmsnorm(fold_rows(residual), fold_rows(x), weight, eps)
        return (total.reshape(x.shape), normed.reshape(x.shape)), 0

    def norm(rows: Tensor, weight: Tensor, eps: Any) -> Tensor:
        # Through this op and not `rmsnorm`, so that a backend that was asked for by name serves it.
        return add_rmsnorm(rows, rows.new_zeros(rows.shape[-1]).expand_as(rows), weight, eps)[1]

    total = residual + x
    return (total, norm_of_batch(norm, size, (0, *in_dims[2:]), total, weight, eps)), 0


register_backends(
    add_rmsnorm,
    norm_fused.KERNELS,
    add_rmsnorm_fused.run,
    add_rmsnorm_fused.accepts,
    add_rmsnorm_fused.gradients,
)
