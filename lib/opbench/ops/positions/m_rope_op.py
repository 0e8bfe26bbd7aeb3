"""Qwen2.5-VL's multimodal rotary position embedding: the op, its inputs and its backends."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from opbench.dispatch import REFERENCE, op
from opbench.ops.common.arguments import unreadable
from opbench.ops.common.backends import register_backends, register_liger
from opbench.ops.common.batching import batch_first
from opbench.ops.positions import rope_host, rope_op
from opbench.ops.positions.rope_host import Kernels


def inputs(
    dtype: torch.dtype,
    device: str,
    batch: int = 2,
    seq: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
    """The sections are in Qwen2.5-VL's proportions: 16, 24 and 24 at a head_dim of 128."""
    q, k, *_ = rope_op.inputs(dtype, device, batch, seq, heads, kv_heads, head_dim)
    pairs = head_dim // 2
    angles = torch.randint(4096, (3, batch, seq, 1), device=device) * rope_op.frequencies(pairs, device)
    spatial = pairs * 3 // 8
    return q, k, angles.cos(), angles.sin(), [pairs - 2 * spatial, spatial, spatial]


def flops(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> int:
    return rope_op.flops(q, k, cos, sin)


def bytes_moved(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> int:
    return 2 * (q.nbytes + k.nbytes) + (cos.nbytes + sin.nbytes) // 3  # each pair needs one axis


@op(
    inputs=inputs,
    pinned=("cos", "sin"),
    constants=("cos", "sin"),
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="m_rope",
)
def m_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`rope` of `q` and `k`, which are (batch, seq, heads, head_dim), by time, height and width.

    `cos` and `sin` are (3, batch, seq, head_dim / 2). `mrope_section` says how many pairs of features, in
    order, take their angle from each of the three axes.
    """
    _require_matching(q.shape, k.shape, cos.shape, sin.shape, mrope_section)
    angles = _by_section(cos, mrope_section), _by_section(sin, mrope_section)
    return rope_op.rope.call_with_backend(REFERENCE, q, k, *angles)


def _by_section(angles: Tensor, sections: Sequence[int]) -> Tensor:
    """Turn M-RoPE's angles into RoPE's, by taking each section of the pairs from its own axis."""
    return torch.cat([part[axis] for axis, part in enumerate(angles.split(list(sections), -1))], -1)


def _shape_mismatch(x: Size, cos: Size, sin: Size, sections: Any) -> str | None:
    if len(x) != 4 or len(cos) != 4 or cos[0] != 3 or cos != sin:
        return (
            "q and k must be (batch, seq, heads, head_dim), "
            "and cos and sin both (3, batch, seq, head_dim / 2); "
            f"got {tuple(x)} with cos {tuple(cos)} and sin {tuple(sin)}"
        )
    are_sizes = isinstance(sections, (list, tuple)) and all(
        isinstance(size, (int, torch.SymInt)) and size >= 0 for size in sections
    )
    if not are_sizes or len(sections) != 3 or sum(sections) != cos[3]:
        return f"mrope_section must be three sizes that add up to the {cos[3]} angles, not {sections!r}"
    return rope_host.shape_mismatch(x, Size(cos[1:]), Size(sin[1:]))


def _require_matching(q: Size, k: Size, cos: Size, sin: Size, sections: Sequence[int]) -> None:
    for x in (q, k):
        if reason := _shape_mismatch(x, cos, sin, sections):
            raise ValueError(reason)


@m_rope.register_batch_rule
def _batched(
    info: Any, in_dims: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[tuple[Tensor, Tensor], int]:
    given = zip((q, k, cos, sin), in_dims, strict=False)
    q, k, cos, sin = (batch_first(tensor, dim, info.batch_size) for tensor, dim in given)
    _require_matching(q.shape[1:], k.shape[1:], cos.shape[1:], sin.shape[1:], mrope_section)

    def rotated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        angles = (t.movedim(0, 1).expand(3, *a.shape[:2], -1, -1).flatten(1, 2) for t in (cos, sin))
        results = m_rope(a.flatten(0, 1), b.flatten(0, 1), *angles, mrope_section)
        return results[0].reshape(a.shape), results[1].reshape(b.shape)

    return rotated(q, k) if q.shape[:3] == k.shape[:3] else (rotated(q, q)[0], rotated(k, k)[0]), 0


def _accepts(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> bool | str:
    reason = unreadable(q, k, cos, sin) or _shape_mismatch(q.shape, cos.shape, sin.shape, mrope_section)
    return reason or rope_host.fits_one_launch(q, k, cos, sin)


def _run(
    kernels: Kernels, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor]:
    return rope_host.run(kernels, q, k, cos, sin, False, mrope_section)


def _gradient(
    kernels: Kernels, upstream: Any, q: Any, k: Any, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor | None, ...]:
    return rope_host.gradient(kernels, upstream, q, k, cos, sin, False, mrope_section)


_LIGER_CALLS = {"LigerQwen2VLMRopeFunction": "q k cos sin mrope_section"}


def _liger(
    liger: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor]:
    cos, sin = (t.expand(3, *q.shape[:2], -1).repeat(1, 1, 1, 2) for t in (cos, sin))
    return rope_op.rotate_by_liger(liger.LigerQwen2VLMRopeFunction.apply, q, k, cos, sin, mrope_section)


def _liger_objection(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Any) -> str | None:
    if 2 * cos.shape[-1] != q.shape[-1]:
        return "Liger's M-RoPE rotates whole heads"
    return rope_op.liger_objection(q, k, cos, sin)


_run_for_training = functools.partial(rope_host.run_for_training, _run)
register_backends(m_rope, "rope", _run, _accepts, _gradient, _run_for_training)
register_liger(m_rope, _liger, _accepts, _liger_objection, calls=_LIGER_CALLS)
