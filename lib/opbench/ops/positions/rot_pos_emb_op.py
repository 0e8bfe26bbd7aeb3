"""The rotary angles of Qwen2.5-VL's vision tower: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes, require_values, widened
from opbench.ops.common.backends import register_backends
from opbench.ops.common.grids import MERGE, checked_grids, make_grids, number_within
from opbench.ops.positions import rope_op
from opbench.ops.positions.rot_pos_emb_host import INDIVISIBLE, accepts, gradient, run, run_for_training


def inputs(
    dtype: torch.dtype,
    device: str,
    images: int = 2,
    frames: int = 2,
    height: int = 3,
    width: int = 5,
    freqs: int = 20,
) -> tuple[Tensor, Tensor, int]:
    require_floating(dtype)
    require_sizes(freqs=freqs)
    inv_freq = rope_op.frequencies(freqs, device) * (0.5 + torch.rand((), device=device))
    return inv_freq.to(dtype), make_grids(device, images, frames, height, width), MERGE


def flops(inv_freq: Tensor, grid_thw: Tensor, spatial_merge_size: int = MERGE) -> int:
    return 2 * inv_freq.numel() * int(grid_thw.prod(1).sum())


def bytes_moved(inv_freq: Tensor, grid_thw: Tensor, spatial_merge_size: int = MERGE) -> int:
    return flops(inv_freq, grid_thw) * inv_freq.itemsize + inv_freq.nbytes + grid_thw.nbytes


@op(inputs=inputs, flops=flops, bytes_moved=bytes_moved, external_accel="rot_pos_emb")
def rot_pos_emb(inv_freq: Tensor, grid_thw: Tensor, spatial_merge_size: int = MERGE) -> Tensor:
    """For each patch, its row times `inv_freq` and then its column times `inv_freq`.

    Patches come frame by frame, and within a frame by the squares that merge into one token. The result is
    (patches, 2 * len(inv_freq)), in the dtype of `inv_freq`.
    """
    if inv_freq.ndim != 1:
        raise ValueError(f"inv_freq must have one dimension, not the shape {tuple(inv_freq.shape)}")
    merge = spatial_merge_size
    frames, height, width = checked_grids(grid_thw, spatial_merge_size=merge)
    require_values((height % merge == 0) & (width % merge == 0), INDIVISIBLE)
    image, number = number_within(frames * height * width)
    number, across = number % (height * width)[image], (width // merge)[image]
    square, corner = number // merge**2, number % merge**2
    places = torch.stack(
        (square // across * merge + corner // merge, square % across * merge + corner % merge), 1
    )
    angles = places.to(inv_freq.device)[:, :, None] * widened(inv_freq)
    return angles.flatten(1).to(inv_freq.dtype)


register_backends(rot_pos_emb, "rot_pos_emb", run, accepts, gradient, run_for_training)
