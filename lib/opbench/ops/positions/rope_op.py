"""Rotary position embedding: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.backends import register_backends
from opbench.ops.positions import rope_fused


def inputs(
    dtype: torch.dtype,
    device: str,
    batch: int = 2,
    seq: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    interleave: bool = False,
    partial_rotary: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
    """With `partial_rotary`, about half of each head is rotated. An odd last feature never is."""
    require_floating(dtype)
    require_sizes(batch=batch, seq=seq, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    q = torch.randn(batch, seq, heads, head_dim, dtype=dtype, device=device)
    k = torch.randn(batch, seq, kv_heads, head_dim, dtype=dtype, device=device)
    pairs = head_dim // (4 if partial_rotary else 2)
    frequencies = 10000.0 ** (-torch.arange(pairs, dtype=torch.float32, device=device) / max(pairs, 1))
    positions = torch.randint(4096, (batch, 1), device=device) + torch.arange(seq, device=device)
    angles = positions[..., None] * frequencies
    return q, k, angles.cos(), angles.sin(), interleave


def flops(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> int:
    return 6 * cos.shape[-1] * (q.shape[:-1].numel() + k.shape[:-1].numel())


def bytes_moved(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> int:
    return 2 * (q.nbytes + k.nbytes) + cos.nbytes + sin.nbytes


@op(
    inputs=inputs,
    variants={"interleave": [False, True], "partial_rotary": [False, True]},
    pinned=("cos", "sin"),
    constants=("cos", "sin"),
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="rope",
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> tuple[Tensor, Tensor]:
    """Rotate pairs of features in each head of `q` and `k`, which are (..., seq, heads, head_dim).

    `cos` and `sin` are (..., seq, rotary_dim / 2) and broadcast over the leading dimensions. Feature i
    pairs with i + rotary_dim / 2, or 2i with 2i + 1 if `interleave`. Features past rotary_dim pass through.
    """
    for x in (q, k):
        if reason := rope_fused.shape_mismatch(x.shape, cos.shape, sin.shape):
            raise ValueError(reason)
    return _rotate(q, cos, sin, interleave), _rotate(k, cos, sin, interleave)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    whole = 2 * pairs == x.shape[-1]
    rotary = widened(x if whole else x[..., : 2 * pairs])
    if interleave:
        a, b = rotary.unflatten(-1, (pairs, 2)).unbind(-1)
        rotated = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)
    else:
        a, b = rotary.split((pairs, pairs), dim=-1)
        rotated = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
    rotated = rotated.to(x.dtype)
    return rotated if whole else torch.cat((rotated, x[..., 2 * pairs :]), dim=-1)


register_backends(rope, "opbench.ops.positions.rope", rope_fused.run, rope_fused.accepts)
