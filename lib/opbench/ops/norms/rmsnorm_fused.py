"""What RMSNorm's Triton, CUDA and C++ backends share: argument checks, layout and autograd."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opbench.ops.common.arguments import FLOATS, unreadable
from opbench.ops.common.gradients import needs_reference, reference_gradients
from opbench.ops.common.layout import as_rows, empty_contiguous

DTYPE_PAIRS = [(dtype, weight) for dtype in FLOATS for weight in dict.fromkeys((dtype, torch.float32))]


class BackwardKernels(Protocol):
    """Of a backend's module. Outputs and the weight are contiguous, and nothing is empty."""

    def partial_sums(self, x: Tensor, rows: int, cols: int) -> int:
        """How many workers share the rows in `backward`."""

    def backward(
        self,
        x: Tensor,
        weight: Tensor,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_weight_parts: Tensor | None,
        rows: int,
        cols: int,
        x_stride: int,
        grad_out_stride: int,
        eps: float,
    ) -> None:
        """Each worker adds its rows' share of the weight's gradient to its own zeroed float32 row."""


class Kernels(BackwardKernels, Protocol):
    def forward(
        self, x: Tensor, weight: Tensor, out: Tensor, rows: int, cols: int, x_stride: int, eps: float
    ) -> None: ...


def accepts(x: Tensor, weight: Tensor, eps: float = 1e-6) -> bool | str:
    if reason := unreadable(x, weight):
        return reason
    if x.ndim == 0 or weight.ndim != 1 or weight.shape[0] != x.shape[-1]:
        return f"weight {tuple(weight.shape)} does not match the last dimension of x {tuple(x.shape)}"
    if weight.dtype is not x.dtype and weight.dtype is not torch.float32:
        return f"weight must be float32 or have the dtype of x, {x.dtype}, not {weight.dtype}"
    if not isinstance(eps, (float, int)) or abs(eps) > 1e38:
        return f"eps must be a Python number that float32 holds, not {eps!r}"
    return True


def run(kernels: Kernels, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    if (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return RmsNorm.apply(x, weight, float(eps), kernels)
    return _forward(kernels, x, weight, float(eps))


def gradients(
    kernels: BackwardKernels, grad_out: Tensor, x: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor | None]:
    return _backward(kernels, x, weight, grad_out, float(eps), weight.requires_grad)


class RmsNorm(torch.autograd.Function):
    """Saves only the inputs: backward reads `x` anyway, and recomputes its scale on the way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.kernels = eps, kernels
        return _forward(kernels, x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *differentiate(ctx.kernels, x, weight, grad_out, ctx.eps, ctx.needs_input_grad[:2]), None, None


def differentiate(
    kernels: BackwardKernels, x: Tensor, weight: Tensor, grad_out: Tensor, eps: float, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients of `x` and `weight`, within autograd's backward pass."""
    if needs_reference(grad_out):
        from opbench.ops.norms.rmsnorm_op import rmsnorm

        return reference_gradients(rmsnorm, (x, weight, eps), (*needed, False), grad_out)[:2]
    return _backward(kernels, x, weight, grad_out, eps, needed[1])


def _forward(kernels: Kernels, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty_contiguous(x)
    if elements := x.numel():
        cols = weight.numel()
        x, x_stride = as_rows(x, cols)
        kernels.forward(x, weight.contiguous(), out, elements // cols, cols, x_stride, eps)
    return out


def _backward(
    kernels: BackwardKernels, x: Tensor, weight: Tensor, grad_out: Tensor, eps: float, weight_needs_grad: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x = empty_contiguous(x)
    if not x.numel():
        return grad_x, torch.zeros_like(weight)
    cols = weight.numel()
    rows = x.numel() // cols
    x, x_stride = as_rows(x, cols)
    grad_out, grad_out_stride = as_rows(grad_out, cols)
    parts = None
    if weight_needs_grad:
        parts = x.new_zeros((kernels.partial_sums(x, rows, cols), cols), dtype=torch.float32)
    kernels.backward(
        x, weight.contiguous(), grad_out, grad_x, parts, rows, cols, x_stride, grad_out_stride, eps
    )
    return grad_x, None if parts is None else parts.sum(0).to(weight.dtype)
