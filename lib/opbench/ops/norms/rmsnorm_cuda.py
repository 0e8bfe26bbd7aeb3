"""Launches rmsnorm.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.norms.rmsnorm_fused import DTYPE_PAIRS

SOURCE = Path(__file__).with_name("rmsnorm.cu")
TEMPLATES = [(dtype, weight, width) for dtype, weight in DTYPE_PAIRS for width in gpu.widths(dtype)]
FORWARD = CudaKernel(
    SOURCE,
    "rmsnorm_forward",
    "T* x, W* weight, T* out, int64_t rows, int64_t cols, int64_t x_stride, float eps",
    templates=TEMPLATES,
)
BACKWARD = CudaKernel(
    SOURCE,
    "rmsnorm_backward",
    "T* x, W* weight, T* grad_out, T* grad_x, float* grad_weight_parts, int64_t rows, int64_t cols, "
    "int64_t x_stride, int64_t grad_out_stride, float eps",
    templates=TEMPLATES,
)


def build() -> None:
    FORWARD.build()
    BACKWARD.build()


def forward(x: Tensor, weight: Tensor, out: Tensor, rows: int, cols: int, x_stride: int, eps: float) -> None:
    width = gpu.access_width(x.dtype, (x, weight, out), (cols, x_stride))
    args = (x, weight, out, rows, cols, x_stride, eps)
    blocks = min(rows, gpu.MAX_BLOCKS)
    FORWARD(*args, grid=blocks, block=gpu.block_size(cols // width), template=(x.dtype, weight.dtype, width))


def partial_sums(x: Tensor, rows: int, cols: int) -> int:
    return min(rows, gpu.resident_blocks(x))


def backward(
    x: Tensor,
    weight: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    parts: Tensor | None,
    rows: int,
    cols: int,
    x_stride: int,
    grad_out_stride: int,
    eps: float,
) -> None:
    width = gpu.access_width(x.dtype, (x, weight, grad_out, grad_x), (cols, x_stride, grad_out_stride))
    args = (x, weight, grad_out, grad_x, parts, rows, cols, x_stride, grad_out_stride, eps)
    blocks = min(rows, gpu.MAX_BLOCKS) if parts is None else len(parts)
    BACKWARD(*args, grid=blocks, block=gpu.block_size(cols // width), template=(x.dtype, weight.dtype, width))
