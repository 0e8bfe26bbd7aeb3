"""`permute` on the routing kernels: its checker and its autograd."""

from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import unreadable, unreadable_indices
from opbench.ops.common.gradients import KernelFunction, needs_reference
from opbench.ops.common.layout import as_int64, as_rows
from opbench.ops.experts.routing_fused import Kernels, combine, topk_of


def malformed(tokens: Tensor, indices: Tensor, num_out_tokens: Any) -> str | None:
    if tokens.ndim != 2 or indices.ndim not in (1, 2) or indices.shape[0] != tokens.shape[0]:
        return (
            "tokens must be (tokens, cols), and indices (tokens,) or (tokens, topk); "
            f"got {tuple(tokens.shape)} and {tuple(indices.shape)}"
        )
    if indices.is_floating_point():
        return f"indices must be integers, not {indices.dtype}"
    if num_out_tokens is not None and (type(num_out_tokens) not in (int, torch.SymInt) or num_out_tokens < 0):
        return f"num_out_tokens must be None or an int from 0 up, not {num_out_tokens!r}"
    return None


def kept(indices: Tensor, num_out_tokens: int | None) -> int:
    return indices.numel() if num_out_tokens is None else min(num_out_tokens, indices.numel())


def accepts(tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None) -> bool | str:
    reason = unreadable(tokens) or unreadable_indices(indices, tokens)
    return reason or malformed(tokens, indices, num_out_tokens) or True


def run(
    kernels: Kernels, tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    if tokens.requires_grad and torch.is_grad_enabled():
        return Permute.apply(tokens, indices, num_out_tokens, kernels)
    return _forward(tokens, indices, num_out_tokens, kernels)


def gradients(
    kernels: Kernels,
    upstream: tuple[Tensor, Any],
    tokens: Tensor,
    indices: Tensor,
    num_out_tokens: int | None,
) -> Tensor:
    order = indices.flatten().argsort(stable=True)[:num_out_tokens]
    return combine(kernels, upstream[0], order, None, len(tokens), topk_of(indices))


class Permute(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, indices: Tensor, num_out_tokens: int | None, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        out, order = _forward(tokens, indices, num_out_tokens, kernels)
        ctx.save_for_backward(order)
        ctx.set_materialize_grads(False)
        ctx.rest = kernels, tokens.shape[0], topk_of(indices)
        return out, order

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        (order,), (kernels, tokens, topk), gradient = ctx.saved_tensors, ctx.rest, upstream[0]
        if gradient is not None and needs_reference(gradient):
            gradient = gradient.new_zeros(tokens, gradient.shape[1]).index_add(0, order // topk, gradient)
        elif gradient is not None:
            gradient = combine(kernels, gradient, order, None, tokens, topk)
        return gradient, None, None, None


def _forward(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    (count, cols), rows, indices = tokens.shape, kept(indices, num_out_tokens), as_int64(indices)
    out, order = tokens.new_empty(rows, cols), indices.new_empty(rows)
    if rows:
        tokens, stride = as_rows(tokens, cols)
        kernels.sort_and_spread(tokens, indices, order, out, count, topk_of(indices), rows, cols, stride)
    return out, order
