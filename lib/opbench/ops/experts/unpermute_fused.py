"""`unpermute` on the routing kernels: its checker and its autograd."""

from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import INDICES, unreadable, unreadable_indices
from opbench.ops.common.gradients import KernelFunction, needs_reference, reference_gradients
from opbench.ops.common.layout import as_int64, as_rows, empty_contiguous
from opbench.ops.experts.routing_fused import Kernels, combine, topk_of


def malformed(permuted: Tensor, order: Tensor, probs: Tensor | None) -> str | None:
    if permuted.ndim != 2 or order.shape != permuted.shape[:1] or order.dtype not in INDICES:
        return (
            "permuted must be (rows, cols), and sorted_indices integers of shape (rows,); "
            f"got {tuple(permuted.shape)} and {order.dtype} {tuple(order.shape)}"
        )
    if probs is not None and (probs.ndim not in (1, 2) or probs.numel() < order.shape[0]):
        return f"probs {tuple(probs.shape)} must be (tokens, topk), with at least {len(order)} entries"
    return None


def accepts(permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> bool | str:
    reason = unreadable(permuted) if probs is None else unreadable(permuted, probs)
    if (
        reason := reason
        or unreadable_indices(sorted_indices, permuted)
        or malformed(permuted, sorted_indices, probs)
    ):
        return reason
    if probs is not None and probs.dtype is not permuted.dtype and probs.dtype is not torch.float32:
        return f"probs must be float32 or have the dtype of permuted, {permuted.dtype}, not {probs.dtype}"
    return True


def run(kernels: Kernels, permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    if (permuted.requires_grad or (probs is not None and probs.requires_grad)) and torch.is_grad_enabled():
        return Unpermute.apply(permuted, as_int64(sorted_indices), probs, kernels)
    return _forward(permuted, as_int64(sorted_indices), probs, kernels)


def gradients(
    kernels: Kernels, grad_out: Tensor, permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> tuple[Tensor | None, ...]:
    partner = permuted if probs is not None and probs.requires_grad else None
    return _backward(kernels, grad_out, partner, as_int64(sorted_indices), probs)


class Unpermute(KernelFunction):
    @staticmethod
    def forward(ctx: Any, permuted: Tensor, order: Tensor, probs: Tensor | None, kernels: Kernels) -> Tensor:
        # Only the gradient of `probs` needs the rows.
        ctx.save_for_backward(permuted if ctx.needs_input_grad[2] else None, order, probs)
        ctx.kernels = kernels
        return _forward(permuted, order, probs, kernels)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        permuted, order, probs = ctx.saved_tensors
        if not needs_reference(grad_out):
            return *_backward(ctx.kernels, grad_out, permuted, order, probs), None
        from opbench.ops.experts.unpermute_op import unpermute

        if permuted is None:  # the op is linear in it, so any values serve
            shape = (len(order), grad_out.shape[1])
            permuted = torch.zeros(shape, dtype=grad_out.dtype, device=order.device, requires_grad=True)
        return *reference_gradients(
            unpermute, (permuted, order, probs), ctx.needs_input_grad[:3], grad_out
        ), None


def _backward(
    kernels: Kernels, grad_out: Tensor, permuted: Any, order: Tensor, probs: Any
) -> tuple[Tensor, None, Tensor | None]:
    """Without `permuted`, there is no gradient for `probs`."""
    (tokens, cols), kept = grad_out.shape, order.shape[0]
    grad_permuted, grad_probs, partner_stride = grad_out.new_empty(kept, cols), None, 0
    if not (kept and cols):
        return grad_permuted, None, None if permuted is None else torch.zeros_like(probs)
    if permuted is not None:
        grad_probs, (permuted, partner_stride) = empty_contiguous(probs), as_rows(permuted, cols)
    grad_out, stride = as_rows(grad_out, cols)
    topk, probs = (1, None) if probs is None else (topk_of(probs), probs.contiguous())
    tensors = (grad_out, order, probs, grad_permuted, permuted, grad_probs)
    kernels.spread(tensors, (tokens, topk, kept, cols, stride, partner_stride))
    return grad_permuted, None, grad_probs


def _forward(permuted: Tensor, order: Tensor, probs: Tensor | None, kernels: Kernels) -> Tensor:
    if probs is None:
        return combine(kernels, permuted, order, None, permuted.shape[0], 1)
    return combine(kernels, permuted, order, probs.contiguous(), probs.shape[0], topk_of(probs))
