"""RMSNorm in Triton. A row that fits one tile stays in registers; a wider one is read again in steps."""

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, require_driver, tile

MAX_BLOCK_COLS = 8192
STEP_COLS = 4096  # with wider steps, backward spills registers

build = require_driver


@triton.jit
def inverse_rms(squares: tl.tensor, cols: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / cols + eps)


@triton.jit
def stepped_inverse_rms(
    x_rows: tl.tensor,
    in_rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    squares = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for step in range(tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        x = load_float32(x_rows + col, in_rows & (col < cols))
        squares += x * x
    return inverse_rms(squares, cols, eps)


@triton.jit
def rmsnorm_forward(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, out_ptr, rows, cols, x_stride, eps,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, ONE_STEP: tl.constexpr,
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    x_rows = x_ptr + row * x_stride
    if not ONE_STEP:
        scale = stepped_inverse_rms(x_rows, row < rows, cols, eps, BLOCK_ROWS, BLOCK_COLS)
    for step in range(1 if ONE_STEP else tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        mask = (row < rows) & (col < cols)
        x = load_float32(x_rows + col, mask)
        if ONE_STEP:
            scale = inverse_rms(x * x, cols, eps)
        tl.store(out_ptr + row * cols + col, x * scale * load_float32(weight_ptr + col, col < cols), mask)


# Both backward kernels, with n = x * scale and g = grad_out * weight:
# grad_x = scale * (g - n * mean(g * n)), and the weight's gradient is the sum of grad_out * n over rows.
@triton.jit
def rmsnorm_backward(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, grad_out_ptr, grad_x_ptr, parts_ptr, rows, cols, x_stride, grad_out_stride, eps,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    col = tl.arange(0, BLOCK_COLS)[None, :]
    weight = load_float32(weight_ptr + col, col < cols)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = indices(block, BLOCK_ROWS)[:, None]
        mask = (row < rows) & (col < cols)
        x = load_float32(x_ptr + row * x_stride + col, mask)
        upstream = load_float32(grad_out_ptr + row * grad_out_stride + col, mask)
        scale = inverse_rms(x * x, cols, eps)
        normed = tl.where(mask, x * scale, 0.0)  # with eps = 0, a padding row's scale is infinite
        projection = tl.sum(upstream * weight * normed, axis=1, keep_dims=True) / cols
        tl.store(grad_x_ptr + row * cols + col, (upstream * weight - normed * projection) * scale, mask)
        grad_weight += upstream * normed
    if parts_ptr is not None:
        part = parts_ptr + tl.program_id(0).to(tl.int64) * cols + col
        tl.store(part, tl.sum(grad_weight, axis=0, keep_dims=True), col < cols)


@triton.jit
def rmsnorm_backward_stepped(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, grad_out_ptr, grad_x_ptr, parts_ptr, rows, cols, x_stride, grad_out_stride, eps,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK_ROWS == 1)
    for block in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = indices(block, 1)[:, None]
        x_row, grad_out_row = x_ptr + row * x_stride, grad_out_ptr + row * grad_out_stride
        scale = stepped_inverse_rms(x_row, row < rows, cols, eps, 1, BLOCK_COLS)
        terms = tl.zeros((1, BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            col = indices(step, BLOCK_COLS)[None, :]
            scaled = load_float32(grad_out_row + col, col < cols) * load_float32(weight_ptr + col, col < cols)
            terms += scaled * (load_float32(x_row + col, col < cols) * scale)
        projection = tl.sum(terms, axis=1, keep_dims=True) / cols
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            col = indices(step, BLOCK_COLS)[None, :]
            normed = load_float32(x_row + col, col < cols) * scale
            upstream = load_float32(grad_out_row + col, col < cols)
            scaled = upstream * load_float32(weight_ptr + col, col < cols)
            tl.store(grad_x_ptr + row * cols + col, (scaled - normed * projection) * scale, col < cols)
            if parts_ptr is not None:
                part = parts_ptr + tl.program_id(0).to(tl.int64) * cols + col
                tl.store(part, load_float32(part, col < cols) + upstream * normed, col < cols)
        tl.debug_barrier()  # for the next row, another thread may load what this one stored


def forward(x: Tensor, weight: Tensor, out: Tensor, rows: int, cols: int, x_stride: int, eps: float) -> None:
    shape = row_tile(cols)
    programs = gpu.ceil_div(rows, shape["BLOCK_ROWS"])
    args = (x, weight, out, rows, cols, x_stride, eps)
    launch(rmsnorm_forward, programs, *args, ONE_STEP=cols <= MAX_BLOCK_COLS, **shape)


def partial_sums(x: Tensor, rows: int, cols: int) -> int:
    return min(gpu.ceil_div(rows, row_tile(cols)["BLOCK_ROWS"]), gpu.resident_blocks(x))


def backward(
    x: Tensor,
    weight: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    parts: Tensor | None,
    rows: int,
    cols: int,
    *strides_and_eps: float,
) -> None:
    kernel = rmsnorm_backward if cols <= MAX_BLOCK_COLS else rmsnorm_backward_stepped
    args = (x, weight, grad_out, grad_x, parts, rows, cols, *strides_and_eps)
    launch(kernel, partial_sums(x, rows, cols), *args, **row_tile(cols))


def row_tile(cols: int) -> dict[str, int]:
    return tile(cols, MAX_BLOCK_COLS if cols <= MAX_BLOCK_COLS else STEP_COLS)
