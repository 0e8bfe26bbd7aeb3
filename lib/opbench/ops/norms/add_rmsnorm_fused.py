"""`add_rmsnorm` on the norms' kernels: its checker and its autograd. Backward is RMSNorm's, on the sum."""

from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import unreadable
from opbench.ops.common.gradients import KernelFunction, needs_reference
from opbench.ops.common.layout import as_rows, empty_contiguous
from opbench.ops.norms import norm_fused, rmsnorm_fused
from opbench.ops.norms.norm_fused import Kernels, backward


def accepts(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> bool | str:
    if reason := unreadable(residual, x):
        return reason
    if residual.shape != x.shape or residual.dtype is not x.dtype:
        return "residual and x must have the same shape and dtype"
    return norm_fused.accepts(x, weight, eps)


def run(
    kernels: Kernels, residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    if (residual.requires_grad or x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return AddRmsNorm.apply(residual, x, weight, float(eps), kernels)
    return _forward(kernels, residual, x, weight, float(eps))


def gradients(
    kernels: Kernels, upstream: tuple[Tensor, Tensor], residual: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    needed = (weight.requires_grad, False)
    grad_x, grad_weight, _ = backward(
        kernels, residual + x, weight, upstream[1], float(eps), needed, upstream[0]
    )
    return grad_x, grad_x, grad_weight


class AddRmsNorm(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, weight: Tensor, eps: float, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        total, normed = _forward(kernels, residual, x, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.kernels = eps, kernels
        ctx.set_materialize_grads(False)  # a model's last sum goes unused
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(total)
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_sum: Tensor | None, grad_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return grad_sum, grad_sum, None, None, None
        total, weight = ctx.saved_tensors
        needed = (any(ctx.needs_input_grad[:2]), ctx.needs_input_grad[2])
        if needs_reference(grad_out) or (grad_sum is not None and needs_reference(grad_sum)):
            grad_x, grad_weight = rmsnorm_fused.by_reference(total, weight, ctx.eps, needed, grad_out)
            grad_x = grad_x if grad_sum is None or grad_x is None else grad_x + grad_sum
        else:
            args = (total, weight, grad_out, ctx.eps, (needed[1], False), grad_sum)
            grad_x, grad_weight, _ = backward(ctx.kernels, *args)
        return grad_x, grad_x, grad_weight, None, None


def _forward(
    kernels: Kernels, residual: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total, out = empty_contiguous(x), empty_contiguous(x)
    if elements := x.numel():
        cols = weight.numel()
        (residual, residual_stride), (x, x_stride) = as_rows(residual, cols), as_rows(x, cols)
        sizes = (elements // cols, cols, x_stride, residual_stride)
        kernels.forward((x, residual, weight.contiguous(), None, total, out), sizes, eps, False)
    return total, out
