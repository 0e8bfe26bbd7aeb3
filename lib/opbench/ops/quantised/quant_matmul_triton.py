"""`quant_matmul` in Triton. Each step unpacks a tile of the weight on chip, within one group."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common.layout import as_matrix
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch
from opbench.ops.quantised.formats import PackedWeight
from opbench.ops.quantised.operands import result_dtype
from opbench.ops.quantised.triton_tiles import add_fp8_product, fitted, tile_position, tiling, vector


@triton.jit
def column_shift(col: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Where a column's code starts, in a word that holds eight columns."""
    lane = col.to(tl.int32) & 7
    return (lane >> 1) * 4 + (lane & 1) * 16 if SCHEME == "awq" else lane * 4


@triton.jit
def load_codes(  # type: ignore[no-untyped-def]
    qweight_ptr, row_stride, col_stride, step, tile_col, n, k,
    SCHEME: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A (BLOCK_K, BLOCK_N) tile. Each word is loaded once, and spread over its codes in registers."""
    ROWS_PER_ITEM: tl.constexpr = 8 if SCHEME == "gptq" or SCHEME == "w4a8" else 1
    COLS_PER_ITEM: tl.constexpr = 8 if SCHEME == "awq" else 1
    row = indices(step, BLOCK_K // ROWS_PER_ITEM)[:, None]
    col = indices(tile_col, BLOCK_N // COLS_PER_ITEM)[None, :]
    inside = (row < k // ROWS_PER_ITEM) & (col < n // COLS_PER_ITEM)
    codes, lane = tl.load(qweight_ptr + row * row_stride + col * col_stride, inside, other=0), tl.arange(0, 8)
    if SCHEME == "awq":
        codes = (codes[:, :, None] >> column_shift(lane, SCHEME)[None, None, :]) & 15
    elif SCHEME != "w8a16":
        codes = (codes[:, None, :] >> (lane * 4)[None, :, None]) & 15
    return tl.reshape(codes, (BLOCK_K, BLOCK_N))


@triton.jit
def packed_matmul(  # type: ignore[no-untyped-def]
    x_ptr, qweight_ptr, out_ptr, m, n, k, steps_per_group,
    x_row_stride, x_col_stride, qweight_row_stride, qweight_col_stride,
    scales_ptr, scales_row_stride, scales_col_stride, qzeros_ptr, qzeros_row_stride, qzeros_col_stride,
    x_scale_ptr, x_scale_stride, channel_scales_ptr, channel_scales_stride,
    SCHEME: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile_row, tile_col = tile_position(m, n, BLOCK_M, BLOCK_N)
    row, col = indices(tile_row, BLOCK_M)[:, None], indices(tile_col, BLOCK_N)[None, :]
    in_rows, in_cols = row < m, col < n
    x_rows, scales_cols = x_ptr + row * x_row_stride, scales_ptr + col * scales_col_stride
    if qzeros_ptr is not None:
        qzeros_cols, zero_shift = qzeros_ptr + (col >> 3) * qzeros_col_stride, column_shift(col, SCHEME)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        inner, group = indices(step, BLOCK_K)[None, :], (step // steps_per_group).to(tl.int64)
        x = tl.load(x_rows + inner * x_col_stride, in_rows & (inner < k), other=0.0)
        codes = load_codes(
            qweight_ptr,
            qweight_row_stride,
            qweight_col_stride,
            step,
            tile_col,
            n,
            k,
            SCHEME,
            BLOCK_K,
            BLOCK_N,
        )
        if qzeros_ptr is not None:
            zeros = tl.load(qzeros_cols + group * qzeros_row_stride, in_cols, other=0) >> zero_shift
            codes -= (zeros + 1 if SCHEME == "gptq" else zeros) & 15
        if SCHEME == "w4a8":
            codes = (codes ^ 8) - 8
        weight = codes.to(tl.float32) * load_float32(scales_cols + group * scales_row_stride, in_cols)
        if SCHEME != "w4a8":
            total = tl.dot(x, weight.to(x.dtype), total, input_precision="ieee")
        elif out_ptr.dtype.element_ty == tl.float32:  # more bits than fp8 tensor cores keep of a sum
            total = tl.dot(x.to(tl.float16), weight.to(x.dtype).to(tl.float16), total)
        else:
            total = add_fp8_product(total, x, weight.to(x.dtype))
    if SCHEME == "w4a8":
        total *= load_float32(channel_scales_ptr + col * channel_scales_stride, in_cols)
        total *= load_float32(x_scale_ptr + row * x_scale_stride, in_rows)
    tl.store(out_ptr + row * n + col, total, in_rows & in_cols)


def run(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None = None,
    group_scales: Tensor | None = None,
    scheme: str = "gptq",
    x_scale: Tensor | None = None,
) -> Tensor:
    packed = PackedWeight(qweight, scales, qzeros, group_scales, scheme)
    k, n = packed.shape
    out = x.new_empty((*x.shape[:-1], n), dtype=result_dtype(x, packed))
    if not out.numel():
        return out
    x = as_matrix(x)
    programs, options = tiling(len(x), n)
    block_k = 32 if out.dtype == torch.float32 else fitted(k, 32, 128 if options["BLOCK_M"] == 16 else 64)
    if packed.groups > 1:
        block_k = math.gcd(block_k, packed.group_size)
    steps_per_group = max(1, math.ceil(packed.group_size / block_k))
    of_groups, of_channels = (scales, None) if group_scales is None else (group_scales, scales)
    args = (x, qweight, out, len(x), n, k, steps_per_group, *x.stride(), *qweight.stride())
    groups = (of_groups, *of_groups.stride(), qzeros, *((0, 0) if qzeros is None else qzeros.stride()))
    channels = (*vector(x_scale), *vector(of_channels))
    launch(packed_matmul, programs, *args, *groups, *channels, SCHEME=scheme, BLOCK_K=block_k, **options)
    return out
