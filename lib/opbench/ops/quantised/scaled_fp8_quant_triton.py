"""`scaled_fp8_quant` in Triton. One scale for the whole tensor takes a launch of its own to find."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.layout import as_rows
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.quantised import formats, operands

MAX_BLOCK_COLS = 8192
FP8_MAX, MIN_SCALE = tl.constexpr(formats.FP8_MAX), tl.constexpr(operands.MIN_SCALE)
BEYOND_HALF = tl.constexpr(formats.BEYOND_HALF)


@triton.jit
def peak_bits(  # type: ignore[no-untyped-def]
    x_rows, in_rows, cols, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
):  # fmt: skip
    """Each row's largest magnitude, as an int32. Bits order as magnitudes do, with NaN on top."""
    peaks = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.int32)
    for step in range(tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        x = load_float32(x_rows + col, in_rows & (col < cols))
        peaks = tl.maximum(peaks, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.max(peaks, axis=1, keep_dims=True)


@triton.jit
def scale_for(bits: tl.tensor) -> tl.tensor:
    scale = tl.div_rn(bits.to(tl.float32, bitcast=True), FP8_MAX)
    return tl.where(scale < MIN_SCALE, MIN_SCALE, scale)


@triton.jit
def rounded_to_odd(x: tl.tensor) -> tl.tensor:
    """`formats.rounded_to_odd`, which makes the cast to fp8 round once on sm_89 too."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits | ((bits & BEYOND_HALF) + BEYOND_HALF)) & (-1 - BEYOND_HALF)).to(tl.float32, bitcast=True)


@triton.jit
def find_peak(  # type: ignore[no-untyped-def]
    x_ptr, peak_ptr, rows, cols, x_stride, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    peaks = peak_bits(x_ptr + row * x_stride, row < rows, cols, BLOCK_ROWS, BLOCK_COLS)
    tl.atomic_max(peak_ptr, tl.max(peaks), sem="relaxed")


@triton.jit
def quantise_rows(  # type: ignore[no-untyped-def]
    x_ptr, peak_ptr, given_ptr, out_ptr, scale_ptr, rows, cols, x_stride,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    x_rows = x_ptr + row * x_stride
    if peak_ptr is None and given_ptr is None:
        scale = scale_for(peak_bits(x_rows, row < rows, cols, BLOCK_ROWS, BLOCK_COLS))
        tl.store(scale_ptr + row, scale, row < rows)
    else:
        scale = scale_for(tl.load(peak_ptr)) if given_ptr is None else tl.load(given_ptr).to(tl.float32)
        tl.store(scale_ptr, scale, tl.program_id(0) == 0)
    for step in range(tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        mask = (row < rows) & (col < cols)
        # Plain `/` is approximate, and would break ties the other way. The conversion to fp8 saturates.
        scaled = tl.div_rn(load_float32(x_rows + col, mask), scale)
        tl.store(out_ptr + row * cols + col, rounded_to_odd(scaled), mask)


def run(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=formats.FP8)
    used = x.new_empty((*x.shape[:-1], 1) if per_token else 1, dtype=torch.float32)
    if not x.numel():
        return out, used.fill_(operands.MIN_SCALE) if scale is None else used.copy_(scale.reshape(1))
    rows, cols = x.shape[:-1].numel(), x.shape[-1]
    x, x_stride = as_rows(x, cols)
    shape = tile(cols, MAX_BLOCK_COLS)
    programs, peak = gpu.ceil_div(rows, shape["BLOCK_ROWS"]), None
    if scale is None and not per_token:
        peak = x.new_zeros(1, dtype=torch.int32)
        launch(find_peak, programs, x, peak, rows, cols, x_stride, **shape)
    launch(quantise_rows, programs, x, peak, scale, out, used, rows, cols, x_stride, **shape)
    return out, used
