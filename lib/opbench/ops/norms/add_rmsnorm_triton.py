"""add_rmsnorm in Triton. A row wider than one tile is added twice, which spares a barrier."""

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch
from opbench.ops.norms.rmsnorm_triton import (
    MAX_BLOCK_COLS,
    backward,
    build,
    inverse_rms,
    partial_sums,
    row_tile,
)

__all__ = ["backward", "build", "forward", "partial_sums"]


@triton.jit
def rounded_sum(residual_ptrs: tl.tensor, x_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    total = load_float32(residual_ptrs, mask) + load_float32(x_ptrs, mask)
    return total.to(x_ptrs.dtype.element_ty).to(tl.float32)


@triton.jit
def add_rmsnorm_forward(  # type: ignore[no-untyped-def]
    residual_ptr, x_ptr, weight_ptr, sum_ptr, out_ptr, rows, cols, residual_stride, x_stride, eps,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, ONE_STEP: tl.constexpr,
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    residual_rows, x_rows = residual_ptr + row * residual_stride, x_ptr + row * x_stride
    if not ONE_STEP:
        squares = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            part = indices(step, BLOCK_COLS)[None, :]
            values = rounded_sum(residual_rows + part, x_rows + part, (row < rows) & (part < cols))
            squares += values * values
        scale = inverse_rms(squares, cols, eps)
    for step in range(1 if ONE_STEP else tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        mask = (row < rows) & (col < cols)
        total = rounded_sum(residual_rows + col, x_rows + col, mask)
        tl.store(sum_ptr + row * cols + col, total, mask)
        if ONE_STEP:
            scale = inverse_rms(total * total, cols, eps)
        tl.store(out_ptr + row * cols + col, total * scale * load_float32(weight_ptr + col, col < cols), mask)


def forward(tensors: tuple[Tensor, ...], sizes: tuple[int, ...], eps: float) -> None:
    rows, cols = sizes[:2]
    shape = row_tile(cols)
    programs = gpu.ceil_div(rows, shape["BLOCK_ROWS"])
    launch(add_rmsnorm_forward, programs, *tensors, *sizes, eps, ONE_STEP=cols <= MAX_BLOCK_COLS, **shape)
