"""The norms in Triton. A row that fits one tile stays in registers; a wider one is read again in steps."""

from typing import Any

import triton
import triton.language as tl

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.norms.norm_host import with_partial_sums

MAX_BLOCK_COLS = 8192
STEP_COLS, STEP_WARPS = 4096, 16  # with more columns a thread, backward spills registers


@triton.jit
def row_mean(values: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.sum(values, axis=1, keep_dims=True) / cols


@triton.jit
def load_input(x_ptr, residual_ptr, row, col, mask, x_stride, residual_stride):  # type: ignore[no-untyped-def]
    """A residual is added and rounded each time, which spares a barrier before reading the sum back."""
    x = load_float32(x_ptr + row * x_stride + col, mask)
    if residual_ptr is not None:
        x += load_float32(residual_ptr + row * residual_stride + col, mask)
        x = x.to(x_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def statistics(x, mask, cols, eps, CENTERED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The mean to subtract and the scale, of whole rows."""
    mean = 0.0
    if CENTERED:
        mean = row_mean(x, cols)
        x = tl.where(mask, x - mean, 0.0)
    return mean, tl.rsqrt(row_mean(x * x, cols) + eps)


@triton.jit
def stepped_statistics(  # type: ignore[no-untyped-def]
    x_ptr, residual_ptr, row, cols, x_stride, residual_stride, eps,
    CENTERED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    mean = 0.0
    if CENTERED:
        values = tl.zeros((1, STEP), tl.float32)
        for step in range(tl.cdiv(cols, STEP)):
            col = indices(step, STEP)[None, :]
            values += load_input(x_ptr, residual_ptr, row, col, col < cols, x_stride, residual_stride)
        mean = row_mean(values, cols)
    squares = tl.zeros((1, STEP), tl.float32)
    for step in range(tl.cdiv(cols, STEP)):
        col = indices(step, STEP)[None, :]
        x = load_input(x_ptr, residual_ptr, row, col, col < cols, x_stride, residual_stride)
        x = tl.where(col < cols, x - mean, 0.0)
        squares += x * x
    return mean, tl.rsqrt(row_mean(squares, cols) + eps)


@triton.jit
def norm_forward(  # type: ignore[no-untyped-def]
    x_ptr, residual_ptr, weight_ptr, bias_ptr, sum_ptr, out_ptr, rows, cols, x_stride, residual_stride, eps,
    CENTERED: tl.constexpr, ONE_STEP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    if not ONE_STEP:
        mean, scale = stepped_statistics(
            x_ptr, residual_ptr, row, cols, x_stride, residual_stride, eps, CENTERED, BLOCK_COLS
        )
    for step in range(1 if ONE_STEP else tl.cdiv(cols, BLOCK_COLS)):
        col = indices(step, BLOCK_COLS)[None, :]
        mask = (row < rows) & (col < cols)
        x = load_input(x_ptr, residual_ptr, row, col, mask, x_stride, residual_stride)
        if sum_ptr is not None:
            tl.store(sum_ptr + row * cols + col, x, mask)
        if ONE_STEP:
            mean, scale = statistics(x, mask, cols, eps, CENTERED)
        result = (x - mean) * scale * load_float32(weight_ptr + col, col < cols)
        if bias_ptr is not None:
            result += load_float32(bias_ptr + col, col < cols)
        tl.store(out_ptr + row * cols + col, result, mask)


@triton.jit
def store_gradient(grad_x_ptr, grad_sum_ptr, offsets, gradient, mask):  # type: ignore[no-untyped-def]
    if grad_sum_ptr is not None:
        gradient += load_float32(grad_sum_ptr + offsets, mask)
    tl.store(grad_x_ptr + offsets, gradient, mask)


@triton.jit
def add_to_part(parts_ptr, col, cols, terms):  # type: ignore[no-untyped-def]
    if parts_ptr is not None:
        part = parts_ptr + tl.program_id(0).to(tl.int64) * cols + col
        tl.store(part, load_float32(part, col < cols) + tl.sum(terms, axis=0, keep_dims=True), col < cols)


# Both backward kernels, with n the normalised row and g = grad_out * weight:
# grad_x = scale * (g - n * mean(g * n)), and less scale * mean(g) if centered.
@triton.jit
def norm_backward(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, grad_out_ptr, grad_sum_ptr, grad_x_ptr, weight_parts_ptr, bias_parts_ptr,
    rows, cols, x_stride, grad_out_stride, eps,
    CENTERED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    col = tl.arange(0, BLOCK_COLS)[None, :]
    weight = load_float32(weight_ptr + col, col < cols)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = indices(block, BLOCK_ROWS)[:, None]
        mask = (row < rows) & (col < cols)
        x = load_float32(x_ptr + row * x_stride + col, mask)
        upstream = load_float32(grad_out_ptr + row * grad_out_stride + col, mask)
        mean, scale = statistics(x, mask, cols, eps, CENTERED)
        normed = tl.where(mask, (x - mean) * scale, 0.0)  # with eps = 0, a padding row's scale is infinite
        g = upstream * weight
        gradient = (g - row_mean(g, cols) if CENTERED else g) - normed * row_mean(g * normed, cols)
        store_gradient(grad_x_ptr, grad_sum_ptr, row * cols + col, gradient * scale, mask)
        grad_weight += upstream * normed
        grad_bias += upstream
    add_to_part(weight_parts_ptr, col, cols, grad_weight)
    add_to_part(bias_parts_ptr, col, cols, grad_bias)


@triton.jit
def norm_backward_stepped(  # type: ignore[no-untyped-def]
    x_ptr, weight_ptr, grad_out_ptr, grad_sum_ptr, grad_x_ptr, weight_parts_ptr, bias_parts_ptr,
    rows, cols, x_stride, grad_out_stride, eps,
    CENTERED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK_ROWS == 1)
    for block in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = indices(block, 1)[:, None]
        x_row, grad_out_row = x_ptr + row * x_stride, grad_out_ptr + row * grad_out_stride
        mean, scale = stepped_statistics(x_ptr, None, row, cols, x_stride, 0, eps, CENTERED, BLOCK_COLS)
        products = tl.zeros((1, BLOCK_COLS), tl.float32)
        shifts = tl.zeros((1, BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            col = indices(step, BLOCK_COLS)[None, :]
            g = load_float32(grad_out_row + col, col < cols) * load_float32(weight_ptr + col, col < cols)
            products += g * ((load_float32(x_row + col, col < cols) - mean) * scale)
            shifts += g
        projection = row_mean(products, cols)
        shift = row_mean(shifts, cols) if CENTERED else 0.0
        for step in range(tl.cdiv(cols, BLOCK_COLS)):
            col = indices(step, BLOCK_COLS)[None, :]
            normed = (load_float32(x_row + col, col < cols) - mean) * scale
            upstream = load_float32(grad_out_row + col, col < cols)
            gradient = upstream * load_float32(weight_ptr + col, col < cols) - shift - normed * projection
            store_gradient(grad_x_ptr, grad_sum_ptr, row * cols + col, gradient * scale, col < cols)
            add_to_part(weight_parts_ptr, col, cols, upstream * normed)
            add_to_part(bias_parts_ptr, col, cols, upstream)
        tl.debug_barrier()  # for the next row, another thread may load what this one stored


def forward(tensors: tuple[Any, ...], sizes: tuple[int, ...], eps: float, centered: bool) -> None:
    rows, cols = sizes[:2]
    shape = _row_tile(cols, MAX_BLOCK_COLS)
    programs = gpu.ceil_div(rows, shape["BLOCK_ROWS"])
    launch(norm_forward, programs, *tensors, *sizes, eps, centered, cols <= MAX_BLOCK_COLS, **shape)


def backward(tensors: tuple[Any, ...], sizes: tuple[int, ...], eps: float, centered: bool) -> None:
    rows, cols = sizes[:2]
    widest = STEP_COLS if centered else MAX_BLOCK_COLS  # the bias's sums need registers too
    kernel, shape = norm_backward if cols <= widest else norm_backward_stepped, _row_tile(cols, widest)
    programs = min(gpu.ceil_div(rows, shape["BLOCK_ROWS"]), gpu.resident_blocks(tensors[0]))
    with_partial_sums(
        tensors,
        programs,
        lambda *pointers: launch(kernel, programs, *pointers, *sizes, eps, centered, **shape),
    )


def _row_tile(cols: int, widest: int) -> dict[str, int]:
    return tile(cols, widest) if cols <= widest else tile(cols, STEP_COLS) | {"num_warps": STEP_WARPS}
