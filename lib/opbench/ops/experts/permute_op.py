"""Sorting tokens by expert: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes
from opbench.ops.common.backends import register_backends
from opbench.ops.experts import permute_fused, routing_fused


def inputs(
    dtype: torch.dtype,
    device: str,
    tokens: int = 8,
    cols: int = 128,
    topk: int = 2,
    experts: int = 4,
    dropped: bool = False,
) -> tuple[Tensor, Tensor, int | None]:
    """With `dropped`, the last quarter of the sorted tokens is left out."""
    require_floating(dtype)
    require_sizes(tokens=tokens, cols=cols, topk=topk, experts=experts)
    if not experts:
        raise ValueError("experts must be positive")
    indices = torch.randint(experts, (tokens, topk), device=device)
    kept = tokens * topk * 3 // 4 if dropped else None
    return torch.randn(tokens, cols, dtype=dtype, device=device), indices, kept


def bytes_moved(tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None) -> int:
    kept, row_bytes = permute_fused.kept(indices, num_out_tokens), tokens.shape[1] * tokens.itemsize
    return (min(len(tokens), kept) + kept) * row_bytes + indices.nbytes + 8 * kept


@op(
    inputs=inputs,
    variants={"dropped": [False, True]},
    flops=lambda *args, **kwargs: 0,
    bytes_moved=bytes_moved,
    external_accel="permute",
)
def permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, stably sorted by expert; and that order.

    `tokens` is (tokens, cols), and `indices` is (tokens,) or (tokens, topk). The order holds positions in
    the flattened `indices`. `num_out_tokens` keeps only that many from the start.
    """
    if reason := permute_fused.malformed(tokens, indices, num_out_tokens):
        raise ValueError(reason)
    order = indices.flatten().argsort(stable=True)[:num_out_tokens]
    return tokens.index_select(0, order // routing_fused.topk_of(indices)), order


register_backends(
    permute, routing_fused.KERNELS, permute_fused.run, permute_fused.accepts, permute_fused.gradients
)
