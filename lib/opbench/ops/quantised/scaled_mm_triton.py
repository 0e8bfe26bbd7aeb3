"""`scaled_mm` in Triton, on the int8 and fp8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common.layout import as_matrix
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch
from opbench.ops.quantised.triton_tiles import add_fp8_product, fitted, tile_position, tiling, vector


@triton.jit
def scaled_matmul(  # type: ignore[no-untyped-def]
    a_ptr, b_ptr, out_ptr, m, n, k, a_row_stride, a_col_stride, b_row_stride, b_col_stride,
    scale_a_ptr, scale_a_stride, scale_b_ptr, scale_b_stride, bias_ptr, bias_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile_row, tile_col = tile_position(m, n, BLOCK_M, BLOCK_N)
    row, col = indices(tile_row, BLOCK_M)[:, None], indices(tile_col, BLOCK_N)[None, :]
    a_rows, b_cols = a_ptr + row * a_row_stride, b_ptr + col * b_col_stride
    in_rows, in_cols = row < m, col < n
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        inner = indices(step, BLOCK_K)
        across, down = inner[None, :], inner[:, None]
        a = tl.load(a_rows + across * a_col_stride, in_rows & (across < k), other=0.0)
        b = tl.load(b_cols + down * b_row_stride, in_cols & (down < k), other=0.0)
        if a.dtype == tl.int8:
            total = tl.dot(a, b, total, out_dtype=tl.int32)
        elif out_ptr.dtype.element_ty == tl.float32:  # more bits than fp8 tensor cores keep of a sum
            total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
        else:
            total = add_fp8_product(total, a, b)
    result = total.to(tl.float32) * load_float32(scale_a_ptr + row * scale_a_stride, in_rows)
    result *= load_float32(scale_b_ptr + col * scale_b_stride, in_cols)
    if bias_ptr is not None:
        result += load_float32(bias_ptr + col * bias_stride, in_cols)
    tl.store(out_ptr + row * n + col, result, in_rows & in_cols)


def run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> Tensor:
    k, n = b.shape
    out = a.new_empty((*a.shape[:-1], n), dtype=out_dtype)
    if out.numel():
        a = as_matrix(a)
        programs, options = tiling(len(a), n)
        args = (a, b, out, len(a), n, k, *a.stride(), *b.stride())
        channels = (*vector(scale_a), *vector(scale_b), *vector(bias))
        block_k = fitted(k, 32, 256 if options["BLOCK_M"] == 16 else 128)  # few rows leave more room
        launch(scaled_matmul, programs, *args, *channels, BLOCK_K=block_k, **options)
    return out
