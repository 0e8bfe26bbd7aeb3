"""Calls add_rmsnorm's kernel in rmsnorm.cpp."""

import torch
from torch import Tensor

from opbench.jit import CppKernel
from opbench.ops.norms.rmsnorm_cpp import BACKWARD, SOURCE, backward, partial_sums
from opbench.ops.norms.rmsnorm_fused import DTYPE_PAIRS

__all__ = ["backward", "build", "forward", "partial_sums"]

FORWARD = CppKernel(
    SOURCE,
    "add_rmsnorm_forward",
    "T* residual, T* x, W* weight, T* sum, T* out, int64_t rows, int64_t cols, int64_t residual_stride, "
    "int64_t x_stride, float eps, int threads",
    templates=DTYPE_PAIRS,
)


def build() -> None:
    FORWARD.build()
    BACKWARD.build()


def forward(tensors: tuple[Tensor, ...], sizes: tuple[int, ...], eps: float) -> None:
    FORWARD(*tensors, *sizes, eps, torch.get_num_threads(), template=(tensors[1].dtype, tensors[2].dtype))
