"""`layernorm` on the norms' kernels: its checker and its autograd."""

from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import unreadable
from opbench.ops.common.gradients import KernelFunction, needs_reference, reference_gradients
from opbench.ops.norms import norm_fused
from opbench.ops.norms.norm_fused import Kernels, backward, forward


def accepts(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> bool | str:
    if bias is not None:
        if reason := unreadable(weight, bias):
            return reason
        if bias.shape != weight.shape or bias.dtype is not weight.dtype:
            return "weight and bias must have the same shape and dtype"
    return norm_fused.accepts(x, weight, eps)


def run(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or _is_trained(bias)):
        return LayerNorm.apply(x, weight, bias, float(eps), kernels)
    return forward(kernels, x, weight, float(eps), bias, True)


def gradients(
    kernels: Kernels, grad_out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor | None, ...]:
    return backward(
        kernels, x, weight, grad_out, float(eps), (weight.requires_grad, _is_trained(bias)), None, True
    )


def _is_trained(bias: Tensor | None) -> bool:
    return bias is not None and bias.requires_grad


class LayerNorm(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.eps, ctx.kernels = eps, kernels
        return forward(kernels, x, weight, eps, bias, True)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if needs_reference(grad_out):
            from opbench.ops.norms.layernorm_op import layernorm

            return *reference_gradients(layernorm, (x, weight, bias, ctx.eps), needed[:4], grad_out), None
        return *backward(ctx.kernels, x, weight, grad_out, ctx.eps, needed[1:3], None, True), None, None
