"""`rmsnorm` on the norms' kernels: its checker and its autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.gradients import KernelFunction, needs_reference, reference_gradients
from opbench.ops.norms import norm_fused
from opbench.ops.norms.norm_fused import Kernels, backward, forward


def accepts(x: Tensor, weight: Tensor, eps: float = 1e-6) -> bool | str:
    return norm_fused.accepts(x, weight, eps)


def run(kernels: Kernels, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    if (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return RmsNorm.apply(x, weight, float(eps), kernels)
    return forward(kernels, x, weight, float(eps))


def gradients(kernels: Kernels, grad_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Any, ...]:
    return backward(kernels, x, weight, grad_out, float(eps), (weight.requires_grad, False))[:2]


class RmsNorm(KernelFunction):
    """Saves only the inputs: backward reads `x` anyway, and recomputes its scale on the way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.kernels = eps, kernels
        return forward(kernels, x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if needs_reference(grad_out):
            return *by_reference(x, weight, ctx.eps, needed[:2], grad_out), None, None
        return *backward(ctx.kernels, x, weight, grad_out, ctx.eps, (needed[1], False)), None


def by_reference(
    x: Tensor, weight: Tensor, eps: float, needed: Sequence[bool], grad_out: Tensor
) -> list[Any]:
    from opbench.ops.norms.rmsnorm_op import rmsnorm

    return reference_gradients(rmsnorm, (x, weight, eps), (*needed, False), grad_out)[:2]
