"""Launches silu_and_mul.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu

SOURCE = Path(__file__).with_name("silu_and_mul.cu")
SIZES = "int64_t rows, int64_t cols, int64_t gate_stride, int64_t up_stride, int64_t up_offset"
FORWARD = CudaKernel(
    SOURCE, "silu_and_mul_forward", f"T* gate, T* up, T* out, {SIZES}", templates=gpu.DTYPE_AND_WIDTH
)
BACKWARD = CudaKernel(
    SOURCE,
    "silu_and_mul_backward",
    f"T* gate, T* up, T* grad_out, T* grad_gate, T* grad_up, {SIZES}, int64_t grad_out_stride",
    templates=gpu.DTYPE_AND_WIDTH,
)


def forward(gate: Tensor, up: Tensor, out: Tensor, *sizes: int) -> None:
    _launch(FORWARD, (gate, up, out), *sizes)


def backward(
    gate: Tensor, up: Tensor, grad_out: Tensor, grad_gate: Tensor, grad_up: Tensor, *sizes: int
) -> None:
    _launch(BACKWARD, (gate, up, grad_out, grad_gate, grad_up), *sizes)


def _launch(kernel: CudaKernel, tensors: tuple[Tensor, ...], rows: int, cols: int, *strides: int) -> None:
    dtype = tensors[0].dtype
    width = gpu.access_width(dtype, tensors, (cols, *strides))
    packs = rows * cols // width
    block = gpu.block_size(packs)
    kernel(
        *tensors, rows, cols, *strides, grid=gpu.ceil_div(packs, block), block=block, template=(dtype, width)
    )
