"""Launches norm.cu."""

from pathlib import Path
from typing import Any

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.norms.norm_host import BACKWARD_PARAMETERS, FORWARD_PARAMETERS, with_partial_sums

SOURCE = Path(__file__).with_name("norm.cu")
FORWARD = CudaKernel(SOURCE, "norm_forward", FORWARD_PARAMETERS, templates=gpu.DTYPES_AND_WIDTH)
BACKWARD = CudaKernel(SOURCE, "norm_backward", BACKWARD_PARAMETERS, templates=gpu.DTYPES_AND_WIDTH)


def forward(tensors: tuple[Any, ...], sizes: tuple[int, ...], eps: float, centered: bool) -> None:
    (x, _, weight, *_), (rows, cols, *_) = tensors, sizes
    width = gpu.access_width(x.dtype, tensors, sizes[1:])
    blocks, threads = min(rows, gpu.MAX_BLOCKS), gpu.block_size(cols // width)
    FORWARD(
        *tensors, *sizes, eps, centered, grid=blocks, block=threads, template=(x.dtype, weight.dtype, width)
    )


def backward(tensors: tuple[Any, ...], sizes: tuple[int, ...], eps: float, centered: bool) -> None:
    (x, weight, *_), (rows, cols, *_) = tensors, sizes
    width = gpu.access_width(x.dtype, tensors, sizes[1:])
    blocks, threads = min(rows, gpu.resident_blocks(x)), gpu.block_size(cols // width)
    template = (x.dtype, weight.dtype, width)

    def launch(*pointers: Any) -> None:
        BACKWARD(*pointers, *sizes, eps, centered, grid=blocks, block=threads, template=template)

    with_partial_sums(tensors, blocks, launch)
