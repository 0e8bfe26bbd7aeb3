"""A convolution by one algorithm, whose gradients are dispatched as ops of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.geometry import Geometry
from opbench.ops.convolution.gradient_ops import conv2d_filter_grad, conv2d_input_grad


def convolve(
    algorithm: Algorithm, sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
        return Convolution.apply(x, weight, bias, algorithm, sizes)
    return algorithm.forward(sizes, x, weight, bias)


def gradients(
    sizes: Geometry, upstream: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of `x`, `weight` and the bias."""
    return (
        conv2d_input_grad(upstream, weight, sizes.x[2:], *sizes.window) if needed[0] else None,
        conv2d_filter_grad(upstream, x, sizes.weight[2:], *sizes.window) if needed[1] else None,
        upstream.sum((0, 2, 3)) if needed[2] else None,
    )


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: Algorithm, sizes: Geometry
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = sizes
        return algorithm.forward(sizes, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *gradients(ctx.sizes, upstream, x, weight, ctx.needs_input_grad), None, None
