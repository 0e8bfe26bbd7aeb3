"""Calls rmsnorm.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from opbench.jit import CppKernel
from opbench.ops.norms.rmsnorm_fused import DTYPE_PAIRS

SOURCE = Path(__file__).with_name("rmsnorm.cpp")
FORWARD = CppKernel(
    SOURCE,
    "rmsnorm_forward",
    "T* x, W* weight, T* out, int64_t rows, int64_t cols, int64_t x_stride, float eps, int threads",
    templates=DTYPE_PAIRS,
)
BACKWARD = CppKernel(
    SOURCE,
    "rmsnorm_backward",
    "T* x, W* weight, T* grad_out, T* grad_x, float* grad_weight_parts, int64_t rows, int64_t cols, "
    "int64_t x_stride, int64_t grad_out_stride, float eps, int threads",
    templates=DTYPE_PAIRS,
)


def build() -> None:
    FORWARD.build()
    BACKWARD.build()


def forward(x: Tensor, weight: Tensor, out: Tensor, *sizes_and_eps: float) -> None:
    FORWARD(x, weight, out, *sizes_and_eps, torch.get_num_threads(), template=(x.dtype, weight.dtype))


def partial_sums(x: Tensor, rows: int, cols: int) -> int:
    return min(rows, torch.get_num_threads())


def backward(
    x: Tensor, weight: Tensor, grad_out: Tensor, grad_x: Tensor, parts: Tensor | None, *sizes_and_eps: float
) -> None:
    threads = torch.get_num_threads() if parts is None else len(parts)
    BACKWARD(x, weight, grad_out, grad_x, parts, *sizes_and_eps, threads, template=(x.dtype, weight.dtype))
