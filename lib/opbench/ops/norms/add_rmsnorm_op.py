"""A residual connection and the RMSNorm after it: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import functional

from opbench.dispatch import REFERENCE, op, stub
from opbench.ops.common.arguments import unreadable
from opbench.ops.common.backends import register_backends, register_liger, register_native, too_wide_for_liger
from opbench.ops.common.batching import batch_first, fold_rows
from opbench.ops.common.layout import as_rows
from opbench.ops.norms import norm_host, rmsnorm_op
from opbench.ops.norms.norm_host import Kernels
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


def _accepts(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> bool | str:
    if reason := unreadable(residual, x):
        return reason
    if residual.shape != x.shape or residual.dtype is not x.dtype:
        return "residual and x must have the same shape and dtype"
    return norm_host.accepts(x, weight, eps)


def _run(
    kernels: Kernels, residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total, out = stub.new_empty(x), stub.new_empty(x)
    if elements := x.numel():
        cols = weight.numel()
        (residual, residual_stride), (x, x_stride) = as_rows(residual, cols), as_rows(x, cols)
        sizes = (elements // cols, cols, x_stride, residual_stride)
        kernels.forward((x, residual, weight.contiguous(), None, total, out), sizes, float(eps), False)
    return total, out


def _run_for_training(
    kernels: Kernels, ctx: Any, residual: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Any, ...]:
    """Save the sum as `x`, with no residual: the gradients depend on nothing else of the two."""
    total, normed = _run(kernels, residual, x, weight, eps)
    ctx.set_materialize_grads(False)  # a model's last sum goes unused
    if not (residual.requires_grad or x.requires_grad):
        ctx.mark_non_differentiable(total)
    return (total, normed), (None, total, weight, eps)


def _gradient(
    kernels: Kernels, upstream: Any, residual: Tensor | None, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    grad_sum, grad_out = upstream
    if grad_out is None:
        return grad_sum, grad_sum, None
    total = x if residual is None else residual + x
    grad_x, grad_weight, _, _ = norm_host.gradient(
        kernels, grad_out, total, weight, None, eps, False, grad_sum
    )
    return grad_x, grad_x, grad_weight, None


def _native(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    total = residual + x
    return total, functional.rms_norm(total, weight.shape, weight, eps)


_LIGER_CALLS = {"LigerFusedAddRMSNormFunction": "X R W eps offset casting_mode in_place"}


def _liger(
    liger: Any, residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    normed, total = liger.LigerFusedAddRMSNormFunction.apply(
        x, residual, weight, float(eps), 0.0, norm_host.LIGER_ROUNDS_ONCE, False
    )
    return total, normed


register_backends(add_rmsnorm, "norm", _run, _accepts, _gradient, _run_for_training)
register_liger(add_rmsnorm, _liger, _accepts, too_wide_for_liger, calls=_LIGER_CALLS)
register_native(add_rmsnorm, _native, _accepts)
