"""Scaled dot-product attention: the op, its inputs and its backends."""

import math
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.dispatch.tuning.table import by_dimension
from opbench.jit import register_torch_compile
from opbench.ops.attention import sdpa_kernels
from opbench.ops.attention.shapes import require_mask_shape, require_valid
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.batching import batch_first, sample_shape
from opbench.ops.common.products import without_autocast

MASKS = ["causal", "none", "boolean", "additive"]


def inputs(
    dtype: torch.dtype,
    device: str,
    batch: int = 2,
    heads: int = 4,
    kv_heads: int = 2,
    seq: int = 6,
    kv_seq: int = 9,
    head_dim: int = 16,
    mask: str = "causal",
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    require_floating(dtype)
    require_sizes(batch=batch, heads=heads, kv_heads=kv_heads, seq=seq, kv_seq=kv_seq, head_dim=head_dim)
    if mask not in MASKS:
        raise ValueError(f"unknown mask {mask!r}; there are: {', '.join(MASKS)}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"heads, {heads}, must be a multiple of kv_heads, {kv_heads}")
    query = torch.randn(batch, heads, seq, head_dim, dtype=dtype, device=device)
    key, value = (torch.randn(batch, kv_heads, kv_seq, head_dim, dtype=dtype, device=device) for _ in "kv")
    attn_mask = None
    if mask == "boolean":
        attn_mask = torch.rand(batch, 1, seq, kv_seq, device=device) < 0.7
        attn_mask[:, :, 1:2] = False  # a padding token, which attends to nothing
    elif mask == "additive":
        attn_mask = torch.randn(1, heads, seq, kv_seq, dtype=dtype, device=device)
    return query, key, value, attn_mask, mask == "causal"


def flops(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, is_causal: bool = False, *_: Any
) -> int:
    """Count the two matrix products, less what causality rules out."""
    batch, heads, seq, head_dim = query.shape
    kv_seq, square = key.shape[2], min(seq, key.shape[2])
    pairs = square * (square + 1) // 2 + (seq - square) * kv_seq if is_causal else seq * kv_seq
    return 2 * batch * heads * pairs * (head_dim + value.shape[3])


def bytes_moved(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, is_causal: bool = False, *_: Any
) -> int:
    seen = slice(query.shape[2] if is_causal else None)
    result = math.prod(query.shape[:3]) * value.shape[3] * query.itemsize
    mask = 0 if attn_mask is None else attn_mask.nbytes
    return query.nbytes + key[:, :, seen].nbytes + value[:, :, seen].nbytes + mask + result


def bucket(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, scale: Any) -> str:
    mask = "causal" if is_causal else "none" if attn_mask is None else "masked"
    return f"{by_dimension(query)} {by_dimension(value)} {mask}"


@op(
    inputs=inputs,
    variants={"mask": MASKS},
    constants="attn_mask",
    flops=flops,
    bytes_moved=bytes_moved,
    bucket=bucket,
)
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, on `(batch, heads, seq, head_dim)` tensors.

    With fewer key heads, consecutive query heads share one. A boolean mask is True where a query may
    attend, and under `is_causal` query i attends to keys 0 to i. A query that attends to nothing gives zeros.
    """
    require_valid(query, key, value, attn_mask, is_causal)
    group = query.shape[1] // key.shape[1]
    keys, values = (widened(tensor).repeat_interleave(group, dim=1) for tensor in (key, value))
    with without_autocast(query):
        scores = widened(query) @ keys.mT * (query.shape[3] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).tril()
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            scores = scores + torch.where(attn_mask, 0.0, -math.inf)  # as PyTorch defines it
        elif attn_mask is not None:
            scores = scores + attn_mask.to(scores.dtype)
        idle = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(idle, 0.0).softmax(-1).masked_fill(idle, 0.0)
        return (weights @ values).to(query.dtype)


@sdpa.register_batch_rule
def _batched(
    info: Any, in_dims: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *options: Any
) -> tuple[Tensor, int]:
    size = info.batch_size
    tensors = [batch_first(t, dim, size) for t, dim in zip((query, key, value), in_dims, strict=False)]
    samples = [tensor.new_empty(()).expand(tensor.shape[1:]) for tensor in tensors]
    require_valid(samples[0], samples[1], samples[2], None, False)
    batch = tensors[0].shape[1]
    if attn_mask is not None:
        shape = sample_shape(attn_mask, in_dims[3])
        require_mask_shape(shape, (*tensors[0].shape[1:4], tensors[1].shape[3]))
        masks = batch_first(attn_mask, in_dims[3], size).reshape(size, *[1] * (4 - len(shape)), *shape)
        attn_mask = masks.expand(size, batch, -1, -1, -1).flatten(0, 1)
    return sdpa(*(t.flatten(0, 1) for t in tensors), attn_mask, *options).unflatten(0, (size, batch)), 0


sdpa_kernels.register(sdpa)
register_torch_compile(sdpa)
sdpa_kernels.register_default(sdpa)
