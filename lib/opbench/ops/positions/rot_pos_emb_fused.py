"""What rot_pos_emb's Triton, CUDA and C++ backends share: argument checks, sizes and autograd."""

from typing import Any, Protocol

import torch
from torch import Tensor

from opbench.ops.common.arguments import unreadable
from opbench.ops.common.gradients import KernelFunction
from opbench.ops.common.grids import MERGE, grids_on_host, unreadable_grids
from opbench.ops.common.products import without_autocast

INDIVISIBLE = "spatial_merge_size must divide every height and width in grid_thw"
_ROWS_PER_SUM = 4096

Table = list[tuple[int, int, int]]  # for each image that has patches: its first patch, height and width


class Kernels(Protocol):
    """A backend's module."""

    def angles(self, inv_freq: Tensor, out: Tensor, table: Table, merge: int) -> None:
        """Both tensors are contiguous, and not empty."""


def accepts(inv_freq: Tensor, grid_thw: Tensor, spatial_merge_size: int = MERGE) -> bool | str:
    if reason := unreadable(inv_freq) or unreadable_grids(grid_thw, spatial_merge_size=spatial_merge_size):
        return reason
    return inv_freq.ndim == 1 or f"inv_freq must have one dimension, not {inv_freq.ndim}"


def run(kernels: Kernels, inv_freq: Tensor, grid_thw: Tensor, spatial_merge_size: int = MERGE) -> Tensor:
    table, patches = [], 0
    for frames, height, width in grids_on_host(grid_thw):
        if height % spatial_merge_size or width % spatial_merge_size:
            raise ValueError(INDIVISIBLE)
        if size := frames * height * width:
            table.append((patches, height, width))
            patches += size
    if inv_freq.requires_grad and torch.is_grad_enabled():
        return RotPosEmb.apply(inv_freq, kernels, patches, table, spatial_merge_size)
    return _angles(inv_freq, kernels, patches, table, spatial_merge_size)


class RotPosEmb(KernelFunction):
    @staticmethod
    def forward(ctx: Any, inv_freq: Tensor, *rest: Any) -> Tensor:
        ctx.rest = rest
        return _angles(inv_freq, *rest)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        # At a frequency of 1, the angles are the rows and columns themselves.
        one = torch.ones(1, dtype=torch.float32, device=grad_out.device)
        places = _angles(one, *ctx.rest)
        upstream = grad_out.float().reshape(places.numel(), grad_out.shape[1] // 2)
        with without_autocast(grad_out):
            return _weighted_sum(upstream, places.view(-1)), None, None, None, None


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Block by block, as a matrix product adds one term after another, and a long one drifts."""
    blocks, left = divmod(len(rows), _ROWS_PER_SUM)
    if not blocks:
        return torch.mv(rows.t(), weights)
    (rows, last_rows), (weights, last_weights) = (t.split((len(t) - left, left)) for t in (rows, weights))
    sums = torch.bmm(weights.view(blocks, 1, _ROWS_PER_SUM), rows.unflatten(0, (blocks, _ROWS_PER_SUM)))
    return sums.sum((0, 1)) + torch.mv(last_rows.t(), last_weights)


def _angles(inv_freq: Tensor, kernels: Kernels, patches: int, table: Table, merge: int) -> Tensor:
    freqs = inv_freq.shape[0]
    out = inv_freq.new_empty(patches, 2 * freqs)
    if patches and freqs:
        kernels.angles(inv_freq.contiguous(), out, table, merge)
    return out
