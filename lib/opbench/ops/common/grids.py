"""`grid_thw`: for each image or video a row of its frames, and its height and width in patches."""

import array
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import INDICES, require_sizes, require_values, unreadable

MERGE = 2  # Qwen2.5-VL makes one token of 2 by 2 patches
MAX_PATCHES = 2**31 - 1  # the bounds of windows are int32
OUT_OF_RANGE = "grid_thw holds a negative size, or 2^31 patches or more"


def make_grids(device: str, images: int, frames: int, height: int, width: int) -> Tensor:
    """Make a `grid_thw` from sizes in merged tokens. Every second image is turned, and one row taller."""
    require_sizes(images=images, frames=frames, height=height, width=width)
    both = torch.tensor(
        [[frames, height * MERGE, width * MERGE], [frames, (width + 1) * MERGE, height * MERGE]]
    )
    return both[torch.arange(images) % 2].to(device)


def malformed(grid_thw: Tensor, **sizes: Any) -> str | None:
    if not isinstance(grid_thw, Tensor):
        return f"grid_thw must be a tensor, not {type(grid_thw).__name__}"
    if grid_thw.ndim != 2 or grid_thw.shape[1] != 3 or grid_thw.dtype not in INDICES:
        return f"grid_thw must be integers of shape (images, 3), not {grid_thw.dtype} {tuple(grid_thw.shape)}"
    return not_positive(**sizes)


def not_positive(**sizes: Any) -> str | None:
    for name, size in sizes.items():
        if not isinstance(size, int) or not 0 < size < 2**31:
            return f"{name} must be a positive int, not {size!r}"
    return None


def unreadable_grids(grid_thw: Tensor, **sizes: Any) -> str | None:
    return unreadable(grid_thw, dtypes=INDICES) or malformed(grid_thw, **sizes)


def checked_grids(grid_thw: Tensor, **sizes: Any) -> tuple[Tensor, ...]:
    """Check the grids, and return their frames, heights and widths as tensors."""
    if reason := malformed(grid_thw, **sizes):
        raise ValueError(reason)
    require_values((grid_thw >= 0).all() & (grid_thw.double().prod(1).sum() <= MAX_PATCHES), OUT_OF_RANGE)
    return grid_thw.long().unbind(1)


def grids_on_host(grid_thw: Tensor) -> list[list[int]]:
    """Check the grids, and return them as lists. The sizes of a kernel's results depend on them."""
    grids, patches = grid_thw.tolist(), 0
    for frames, height, width in grids:
        patches += frames * height * width
        if frames < 0 or height < 0 or width < 0 or patches > MAX_PATCHES:
            raise ValueError(OUT_OF_RANGE)
    return grids


def number_within(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For items in groups of these sizes, return each one's group and its number within that group."""
    group = torch.repeat_interleave(sizes)
    return group, torch.arange(group.shape[0], device=sizes.device) - (sizes.cumsum(0) - sizes)[group]


def table_on_host(rows: Sequence[Sequence[int]]) -> "array.array[int]":
    """Pack a table for a C++ kernel. Making a tensor would double the time of a small call."""
    return array.array("q", itertools.chain(*rows))


def table_beside(tensor: Tensor, rows: Sequence[Sequence[int]]) -> Tensor:
    """Copy a table to this tensor's device, for a GPU kernel."""
    return torch.tensor(rows, dtype=torch.int64, device=tensor.device)
