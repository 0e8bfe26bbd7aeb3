"""The arguments that attention takes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_valid(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool
) -> None:
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(f"needs (batch, heads, seq, head_dim) tensors, not {_shapes(query, key, value)}")
    if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0] or key.shape[3] != query.shape[3]:
        raise ValueError(
            "key needs the batch and head_dim of query, and the batch, heads and seq of value; "
            f"got {_shapes(query, key, value)}"
        )
    if key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ValueError(f"{query.shape[1]} query heads cannot share {key.shape[1]} key heads evenly")
    if query.shape[3] == 0:
        raise ValueError("head_dim must be positive")
    if attn_mask is None:
        return
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not {type(attn_mask).__name__}")
    if is_causal:
        raise ValueError("give attn_mask or is_causal, not both")
    if attn_mask.dtype is not torch.bool and not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean or floating-point, not {attn_mask.dtype}")
    require_mask_shape(attn_mask.shape, (*query.shape[:3], key.shape[2]))


def require_mask_shape(mask: Sequence[int], scores: Sequence[int]) -> None:
    if len(mask) > 4 or any(m != 1 and m != s for m, s in zip(mask[::-1], scores[::-1], strict=False)):
        raise ValueError(f"attn_mask {tuple(mask)} does not broadcast to the scores {tuple(scores)}")


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
