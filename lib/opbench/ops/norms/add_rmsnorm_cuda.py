"""Launches add_rmsnorm's kernel in rmsnorm.cu."""

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.norms.rmsnorm_cuda import BACKWARD, SOURCE, TEMPLATES, backward, partial_sums

__all__ = ["backward", "build", "forward", "partial_sums"]

FORWARD = CudaKernel(
    SOURCE,
    "add_rmsnorm_forward",
    "T* residual, T* x, W* weight, T* sum, T* out, int64_t rows, int64_t cols, int64_t residual_stride, "
    "int64_t x_stride, float eps",
    templates=TEMPLATES,
)


def build() -> None:
    FORWARD.build()
    BACKWARD.build()


def forward(tensors: tuple[Tensor, ...], sizes: tuple[int, ...], eps: float) -> None:
    (_, x, weight, *_), (rows, cols, *_) = tensors, sizes
    width = gpu.access_width(x.dtype, tensors, sizes[1:])
    blocks, threads = min(rows, gpu.MAX_BLOCKS), gpu.block_size(cols // width)
    FORWARD(*tensors, *sizes, eps, grid=blocks, block=threads, template=(x.dtype, weight.dtype, width))
