"""Cross entropy in Triton. Forward reads a row once, rescaling its sum whenever the largest logit grows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.loss.cross_entropy_host import MEAN, NONE

MAX_BLOCK_COLS = 8192


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_forward(  # type: ignore[no-untyped-def]
    logits_ptr, target_ptr, losses_ptr, stats_ptr, rows, classes, stride, ignore_index,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    label = tl.load(target_ptr + row, row < rows, other=ignore_index)
    counted = label != ignore_index
    largest = tl.full((BLOCK_ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for step in range(tl.cdiv(classes, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        x = tl.load(logits_ptr + row * stride + col, counted & (col < classes), float("-inf")).to(tl.float32)
        grown = tl.maximum(largest, tl.max(x, axis=1, keep_dims=True))
        shift = tl.where(grown == float("-inf"), 0.0, grown)
        total = total * tl.exp(largest - shift) + tl.sum(tl.exp(x - shift), axis=1, keep_dims=True)
        largest = grown
    # A kernel cannot raise, so a label that is no class gives NaN.
    is_class = (label >= 0) & (label < classes)
    picked = load_float32(logits_ptr + row * stride + label, counted & is_class)
    log_sum = tl.where(is_class, tl.log(total), float("nan"))
    tl.store(losses_ptr + row, tl.where(counted, largest - picked + log_sum, 0.0), row < rows)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, largest, row < rows)
        tl.store(stats_ptr + 2 * row + 1, log_sum, row < rows)


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_backward(  # type: ignore[no-untyped-def]
    logits_ptr, target_ptr, stats_ptr, scale_ptr, grad_ptr, rows, classes, stride, ignore_index,
    PER_ROW: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(classes, BLOCK_COLS)
    row = indices(tl.program_id(0) // steps, BLOCK_ROWS)[:, None]
    col = indices(tl.program_id(0) % steps, BLOCK_COLS)[None, :]
    label = tl.load(target_ptr + row, row < rows, other=ignore_index)
    counted = label != ignore_index
    x = load_float32(logits_ptr + row * stride + col, counted & (col < classes))
    largest, log_sum = (
        load_float32(stats_ptr + 2 * row, counted),
        load_float32(stats_ptr + 2 * row + 1, counted),
    )
    scale = load_float32(scale_ptr + row * PER_ROW, counted)
    gradient = (tl.exp(x - largest - log_sum) - tl.where(col == label, 1.0, 0.0)) * scale
    tl.store(grad_ptr + row * classes + col, gradient, (row < rows) & (col < classes))


def forward(
    logits: Tensor, target: Tensor, out: Tensor, stats: Tensor | None, sizes: tuple[int, ...], reduction: str
) -> None:
    rows, classes, _, ignore_index = sizes
    losses = out if reduction == NONE else logits.new_empty(rows, dtype=torch.float32)
    shape = tile(classes, MAX_BLOCK_COLS)
    launch(
        cross_entropy_forward,
        gpu.ceil_div(rows, shape["BLOCK_ROWS"]),
        logits,
        target,
        losses,
        stats,
        *sizes,
        **shape,
    )
    if reduction != NONE:
        out.copy_(losses.sum() / (target != ignore_index).sum() if reduction == MEAN else losses.sum())


def backward(tensors: tuple[Tensor, ...], sizes: tuple[int, ...], reduction: str) -> None:
    (logits, target, stats, scale, grad_logits), (rows, classes, _, ignore_index) = tensors, sizes
    if reduction == MEAN:
        scale = scale.float() / (target != ignore_index).sum()
    shape = tile(classes, MAX_BLOCK_COLS)
    programs = gpu.ceil_div(rows, shape["BLOCK_ROWS"]) * gpu.ceil_div(classes, shape["BLOCK_COLS"])
    args = (logits, target, stats, scale, grad_logits, *sizes, int(reduction == NONE))
    launch(cross_entropy_backward, programs, *args, **shape)
