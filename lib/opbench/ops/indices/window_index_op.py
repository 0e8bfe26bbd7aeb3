"""The attention windows of Qwen2.5-VL's vision tower: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import index_dtype
from opbench.ops.common.backends import register_backends
from opbench.ops.common.grids import MERGE, checked_grids, make_grids, number_within
from opbench.ops.indices.window_index_host import TOO_SMALL, accepts, count, run


def inputs(
    dtype: torch.dtype, device: str, images: int = 2, frames: int = 2, height: int = 6, width: int = 8
) -> tuple[Tensor, int, int, int]:
    return make_grids(device, images, frames, height, width).to(index_dtype(dtype)), MERGE, 112, 14


def bytes_moved(
    grid_thw: Tensor, spatial_merge_size: int = MERGE, window_size: int = 112, patch_size: int = 14
) -> int:
    side = window_size // spatial_merge_size // patch_size
    _, tokens, windows = count(grid_thw, spatial_merge_size, side)
    return grid_thw.nbytes + 8 * tokens + 4 * (windows + 1)


@op(
    inputs=inputs,
    dtypes=[torch.int64],
    flops=lambda *args, **kwargs: 0,
    bytes_moved=bytes_moved,
    external_accel="get_window_index",
)
def get_window_index(
    grid_thw: Tensor, spatial_merge_size: int = MERGE, window_size: int = 112, patch_size: int = 14
) -> tuple[Tensor, Tensor]:
    """The merged tokens in the order of their windows, and the windows' bounds in patches, as int32.

    A window is `window_size` pixels square, and smaller at a frame's right and lower edges.
    """
    merge = spatial_merge_size
    frames, height, width = checked_grids(
        grid_thw, spatial_merge_size=merge, window_size=window_size, patch_size=patch_size
    )
    if not (side := window_size // merge // patch_size):
        raise ValueError(TOO_SMALL)
    rows, cols = height // merge, width // merge
    image, number = number_within(frames * rows * cols)
    rows, cols = rows[image], cols[image]
    token = torch.arange(image.shape[0], device=grid_thw.device)
    top_left = token - number // cols % rows % side * cols - number % cols % side
    top_left, order = top_left.sort(stable=True)
    starts = torch.nonzero(top_left == order)[:, 0]
    bounds = torch.cat((starts, starts.new_full((1,), image.shape[0]))) * merge**2
    return order, bounds.int()


register_backends(get_window_index, "window_index", run, accepts, backends=("cuda_inline", "cpp"))
