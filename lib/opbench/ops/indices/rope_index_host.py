"""What get_rope_index's CUDA and C++ backends share: argument checks and layout."""

from typing import Any, Protocol

import torch
from torch import Tensor

from opbench.dispatch import stub
from opbench.ops.common import grids
from opbench.ops.common.arguments import INDICES, unreadable
from opbench.ops.common.layout import as_int64

MISMATCH = (
    "the token types do not fit the grids: types must be 0, 1 or 2, each run of 1 or 2 needs a grid of as "
    "many merged tokens, and a frame's duration cannot be negative or infinite"
)
C_PARAMETERS = (
    "int64_t* types, int64_t* image_grids, int64_t* video_grids, float* seconds, int64_t* mask, "
    "int64_t* positions, int64_t* deltas, "
    "int64_t batch, int64_t seq, int64_t images, int64_t videos, int64_t merge, float tokens_per_second, "
    "int64_t spatial"
)
_INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8, torch.bool)


class Kernels(Protocol):
    """A backend's module."""

    def fill(self, tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> bool:
        """Takes C_PARAMETERS, contiguous or None. Returns whether the types fit the grids."""


def malformed(
    types: Tensor,
    images: Tensor | None,
    videos: Tensor | None,
    seconds: Tensor | None,
    mask: Tensor | None,
    merge: Any,
    tokens_per_second: Any,
) -> str | None:
    for value in (types, *(each for each in (seconds, mask) if each is not None)):
        if not isinstance(value, Tensor):
            return f"the token types, durations and mask must be tensors, not {type(value).__name__}"
    if types.ndim != 2 or types.dtype not in _INTEGERS:
        return f"mm_token_type_ids must be (batch, seq) integers, not {types.dtype} {tuple(types.shape)}"
    if mask is not None and mask.shape != types.shape:
        return f"attention_mask {tuple(mask.shape)} must match mm_token_type_ids {tuple(types.shape)}"
    for grid in (images, videos):
        if grid is not None and (reason := grids.malformed(grid)):
            return reason
    if seconds is not None and seconds.shape != (0 if videos is None else len(videos),):
        return f"second_per_grid_ts {tuple(seconds.shape)} must have one value for each row of video_grid_thw"
    if not isinstance(tokens_per_second, (int, float)) or not 0 <= tokens_per_second < 2**31:
        return f"tokens_per_second must be a number from 0 up, not {tokens_per_second!r}"
    return grids.not_positive(spatial_merge_size=merge)


def accepts(types: Tensor, images: Any, videos: Any, seconds: Any, mask: Any, *numbers: Any) -> bool | str:
    integers = [t for t in (images, videos, mask) if t is not None]
    if reason := unreadable(types, *integers, dtypes=_INTEGERS):
        return reason
    if seconds is not None and (reason := unreadable(seconds)):
        return reason
    return malformed(types, images, videos, seconds, mask, *numbers) or True


def run(
    spatial: bool,
    kernels: Kernels,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Tensor | None = None,
    attention_mask: Tensor | None = None,
    spatial_merge_size: int = grids.MERGE,
    tokens_per_second: float = 2.0,
) -> tuple[Tensor, Tensor]:
    types = as_int64(mm_token_type_ids)
    images, videos, mask = (
        t if t is None else as_int64(t) for t in (image_grid_thw, video_grid_thw, attention_mask)
    )
    seconds = None if second_per_grid_ts is None else second_per_grid_ts.float().contiguous()
    batch, seq = types.shape
    positions, deltas = stub.new_empty(types, (3, batch, seq)), stub.new_empty(types, (batch, 1))
    counts = (0 if grid is None else grid.shape[0] for grid in (images, videos))
    numbers = (batch, seq, *counts, spatial_merge_size, float(tokens_per_second), int(spatial))
    if batch and not kernels.fill((types, images, videos, seconds, mask, positions, deltas), numbers):
        raise ValueError(MISMATCH)
    return positions, deltas
