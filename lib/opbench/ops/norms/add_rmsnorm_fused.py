"""What add_rmsnorm's Triton, CUDA and C++ backends share. Backward is RMSNorm's, on the sum."""

from typing import Any, Protocol

import torch
from torch import Tensor

from opbench.ops.common.arguments import unreadable
from opbench.ops.common.layout import as_rows, empty_contiguous
from opbench.ops.norms import rmsnorm_fused


class Kernels(rmsnorm_fused.BackwardKernels, Protocol):
    def forward(self, tensors: tuple[Tensor, ...], sizes: tuple[int, int, int, int], eps: float) -> None:
        """`tensors`: residual, x, weight, sum, out. `sizes`: rows, cols, and the two inputs' row strides."""


def accepts(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> bool | str:
    if reason := unreadable(residual, x):
        return reason
    if residual.shape != x.shape or residual.dtype is not x.dtype:
        return "residual and x must have the same shape and dtype"
    return rmsnorm_fused.accepts(x, weight, eps)


def run(
    kernels: Kernels, residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    if (residual.requires_grad or x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return AddRmsNorm.apply(residual, x, weight, float(eps), kernels)
    return _forward(kernels, residual, x, weight, float(eps))


def gradients(
    kernels: Kernels, upstream: tuple[Tensor, Tensor], residual: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_sum, grad_weight = rmsnorm_fused.gradients(kernels, upstream[1], residual + x, weight, eps)
    grad_sum += upstream[0]
    return grad_sum, grad_sum, grad_weight


class AddRmsNorm(torch.autograd.Function):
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
        grad_weight = None
        if grad_out is not None:
            total, weight = ctx.saved_tensors
            needed = (any(ctx.needs_input_grad[:2]), ctx.needs_input_grad[2])
            through, grad_weight = rmsnorm_fused.differentiate(
                ctx.kernels, total, weight, grad_out, ctx.eps, needed
            )
            grad_sum = through if grad_sum is None or through is None else through + grad_sum
        return grad_sum, grad_sum, grad_weight, None, None


def _forward(
    kernels: Kernels, residual: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total, out = empty_contiguous(x), empty_contiguous(x)
    if elements := x.numel():
        cols = weight.numel()
        (residual, residual_stride), (x, x_stride) = as_rows(residual, cols), as_rows(x, cols)
        sizes = (elements // cols, cols, residual_stride, x_stride)
        kernels.forward((residual, x, weight.contiguous(), total, out), sizes, eps)
    return total, out
