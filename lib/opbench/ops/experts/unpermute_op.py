"""Bringing the experts' results back to their tokens: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_sizes, widened
from opbench.ops.common.backends import register_backends
from opbench.ops.experts import permute_op, routing_fused, unpermute_fused


def inputs(
    dtype: torch.dtype, device: str, tokens: int = 8, cols: int = 128, topk: int = 2, probs: str = "same"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`probs` have the "same" dtype, are "float32" with a quarter of the tokens dropped, or are "none"."""
    _, indices, kept = permute_op.inputs(dtype, device, tokens, 0, topk, 64, dropped=probs == "float32")
    require_sizes(cols=cols)
    order = indices.flatten().argsort(stable=True)[:kept].clone()
    weights = torch.randn(tokens, topk, device=device).softmax(-1)
    weights = weights.to(dtype if probs == "same" else torch.promote_types(dtype, torch.float32))
    return (
        torch.randn(len(order), cols, dtype=dtype, device=device),
        order,
        None if probs == "none" else weights,
    )


def flops(permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> int:
    return 0 if probs is None else 2 * permuted.numel()


def bytes_moved(permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> int:
    written = len(permuted if probs is None else probs) * permuted.shape[1] * permuted.itemsize
    return permuted.nbytes + sorted_indices.nbytes + (0 if probs is None else probs.nbytes) + written


@op(
    inputs=inputs,
    variants={"probs": ["same", "float32", "none"]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="unpermute",
)
def unpermute(permuted: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    """Undo `permute`, given its order. The entries of `sorted_indices` must differ from each other.

    With `probs`, (tokens, topk), each token's rows are weighted and summed, and dropped ones count as zero.
    Without, the rows are only put back in order.
    """
    if reason := unpermute_fused.malformed(permuted, sorted_indices, probs):
        raise ValueError(reason)
    order = sorted_indices.long()
    if probs is None:
        return torch.zeros_like(permuted).index_copy(0, order, permuted)
    weighted = widened(permuted) * widened(probs).flatten()[order, None]
    slots = weighted.new_zeros(probs.numel(), permuted.shape[1]).index_copy(0, order, weighted)
    return slots.view(len(probs), routing_fused.topk_of(probs), permuted.shape[1]).sum(1).to(permuted.dtype)


register_backends(
    unpermute, routing_fused.KERNELS, unpermute_fused.run, unpermute_fused.accepts, unpermute_fused.gradients
)
