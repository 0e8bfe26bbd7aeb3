"""`m_rope` on RoPE's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from opbench.ops.common.arguments import unreadable
from opbench.ops.positions import rope_fused
from opbench.ops.positions.rope_fused import Kernels, Rope, rotate


def shape_mismatch(x: Size, cos: Size, sin: Size, sections: Any) -> str | None:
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
    return rope_fused.shape_mismatch(x, Size(cos[1:]), Size(sin[1:]))


def accepts(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]) -> bool | str:
    reason = unreadable(q, k, cos, sin) or shape_mismatch(q.shape, cos.shape, sin.shape, mrope_section)
    return reason or rope_fused.fits_one_launch(q, k, cos, sin)


def run(
    kernels: Kernels, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor]:
    if (q.requires_grad or k.requires_grad) and torch.is_grad_enabled():
        return Rope.apply(q, k, cos, sin, False, tuple(mrope_section), kernels)
    return rotate(kernels, q, k, cos, sin, False, mrope_section, 1.0)


def gradients(
    kernels: Kernels,
    upstream: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
) -> tuple[Tensor, Tensor]:
    return rotate(kernels, *upstream, cos, sin, False, mrope_section, -1.0)
