"""Rotary position embedding: the op, its inputs and its backends."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.backends import LIGER_MAX_COLS, refuse_create_graph, register_backends, register_liger
from opbench.ops.common.batching import batch_first
from opbench.ops.common.layout import contiguous_copy
from opbench.ops.positions import rope_host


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
    positions = torch.randint(4096, (batch, 1), device=device) + torch.arange(seq, device=device)
    angles = positions[..., None] * frequencies(pairs, device)
    return q, k, angles.cos(), angles.sin(), interleave


def frequencies(pairs: int, device: str) -> Tensor:
    return 10000.0 ** (-torch.arange(pairs, dtype=torch.float32, device=device) / max(pairs, 1))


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
    _require_matching(q.shape, k.shape, cos.shape, sin.shape)
    return _rotate(q, cos, sin, interleave), _rotate(k, cos, sin, interleave)


def _require_matching(q: Size, k: Size, cos: Size, sin: Size) -> None:
    for x in (q, k):
        if reason := rope_host.shape_mismatch(x, cos, sin):
            raise ValueError(reason)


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


@rope.register_batch_rule
def _batched(
    info: Any, in_dims: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool
) -> tuple[tuple[Tensor, Tensor], int]:
    given = zip((q, k, cos, sin), in_dims, strict=False)
    q, k, *angles = (batch_first(tensor, dim, info.batch_size) for tensor, dim in given)
    _require_matching(*(tensor.shape[1:] for tensor in (q, k, *angles)))
    if in_dims[2] is None and in_dims[3] is None and cos.ndim == 2:
        angles = [cos, sin]  # they broadcast over any batch as they are
    if q.shape[:-2] == k.shape[:-2]:
        return _rotate_batch(q, k, angles, interleave), 0
    # Their tokens differ, so they cannot share a launch, here or in a plain call.
    return (_rotate_batch(q, q, angles, interleave)[0], _rotate_batch(k, k, angles, interleave)[0]), 0


def _rotate_batch(q: Tensor, k: Tensor, angles: list[Tensor], interleave: bool) -> tuple[Tensor, Tensor]:
    """Folds every dimension before seq into one. `angles` have the batch first, or only two dimensions."""
    leading = q.shape[:-3]

    def folded(angle: Tensor) -> Tensor:
        if angle.ndim == 2:
            return angle
        angle = angle.reshape(angle.shape[0], *[1] * (q.ndim - 1 - angle.ndim), *angle.shape[1:])
        return angle.expand(*leading, -1, -1).flatten(0, -3)

    rotated = rope(q.flatten(0, -4), k.flatten(0, -4), *map(folded, angles), interleave)
    return rotated[0].reshape(q.shape), rotated[1].reshape(k.shape)


_LIGER_CALLS = {"LigerRopeFunction": "q k cos sin position_ids unsqueeze_dim rotary_dim"}


def _liger(
    liger: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False
) -> tuple[Tensor, Tensor]:
    cos, sin = (t.expand(*t.shape[:-2], q.shape[1], -1) for t in (cos, sin))
    return rotate_by_liger(liger.LigerRopeFunction.apply, q, k, cos, sin, None, 1, 2 * cos.shape[-1])


def rotate_by_liger(rotate: Callable[..., Any], q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Call Liger on copies of (batch, heads, seq, head_dim), since it rotates in place both ways."""
    results = rotate(contiguous_copy(q).transpose(1, 2), contiguous_copy(k).transpose(1, 2), *rest)
    q, k = (result.transpose(1, 2) for result in results)
    for result in (q, k):
        if result.requires_grad:
            result.register_hook(_own_copy)
    return q, k


def _own_copy(gradient: Tensor | None) -> Tensor | None:
    refuse_create_graph()
    return None if gradient is None else contiguous_copy(gradient)


def liger_objection(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> str | None:
    if interleave:
        return "Liger's RoPE does not interleave"
    if q.ndim != 4:
        return "Liger takes (batch, seq, heads, head_dim)"
    if (per_token := max(q.shape[2], k.shape[2]) * q.shape[3]) > LIGER_MAX_COLS:
        return f"Liger holds a token's heads in one block, and these have {per_token} features"
    return None


_run_for_training = functools.partial(rope_host.run_for_training, rope_host.run)
register_backends(rope, "rope", rope_host.run, rope_host.accepts, rope_host.gradient, _run_for_training)
register_liger(rope, _liger, rope_host.accepts, liger_objection, calls=_LIGER_CALLS)
