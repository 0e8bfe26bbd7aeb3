"""silu(gate) * up in Triton: one tile a program."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile


@triton.jit
def own_tile(cols: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr) -> tuple:
    # The grid has one dimension, since its second could hold only 65535 programs.
    tiles_per_row = (cols - 1) // BLOCK_COLS + 1
    row = indices(tl.program_id(0) // tiles_per_row, BLOCK_ROWS)
    col = indices(tl.program_id(0) % tiles_per_row, BLOCK_COLS)
    return row[:, None], col[None, :]


@triton.jit
def silu_and_mul_forward(  # type: ignore[no-untyped-def]
    gate_ptr, up_ptr, out_ptr, rows, cols, gate_stride, up_stride, up_offset,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row, col = own_tile(cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)
    gate = load_float32(gate_ptr + row * gate_stride + col, mask)
    up = load_float32(up_ptr + up_offset + row * up_stride + col, mask)
    tl.store(out_ptr + row * cols + col, gate / (1 + tl.exp(-gate)) * up, mask)


@triton.jit
def silu_and_mul_backward(  # type: ignore[no-untyped-def]
    gate_ptr, up_ptr, grad_out_ptr, grad_gate_ptr, grad_up_ptr,
    rows, cols, gate_stride, up_stride, up_offset, grad_out_stride,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row, col = own_tile(cols, BLOCK_ROWS, BLOCK_COLS)
    mask = (row < rows) & (col < cols)
    gate = load_float32(gate_ptr + row * gate_stride + col, mask)
    up = load_float32(up_ptr + up_offset + row * up_stride + col, mask)
    upstream = load_float32(grad_out_ptr + row * grad_out_stride + col, mask)
    sigmoid = 1 / (1 + tl.exp(-gate))
    at = row * cols + row * up_offset + col
    tl.store(grad_gate_ptr + at, upstream * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(grad_up_ptr + up_offset + at, upstream * (gate * sigmoid), mask)


def forward(gate: Tensor, up: Tensor, out: Tensor, *sizes: int) -> None:
    _launch(silu_and_mul_forward, (gate, up, out), *sizes)


def backward(
    gate: Tensor, up: Tensor, grad_out: Tensor, grad_gate: Tensor, grad_up: Tensor, *sizes: int
) -> None:
    _launch(silu_and_mul_backward, (gate, up, grad_out, grad_gate, grad_up), *sizes)


def _launch(kernel: Any, tensors: tuple[Tensor, ...], rows: int, cols: int, *strides: int) -> None:
    shape = tile(cols)
    programs = gpu.ceil_div(rows, shape["BLOCK_ROWS"]) * gpu.ceil_div(cols, shape["BLOCK_COLS"])
    launch(kernel, programs, *tensors, rows, cols, *strides, **shape)
