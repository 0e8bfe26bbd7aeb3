"""Launches rope.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.positions.rope_fused import C_PARAMETERS, Layout

ROPE = CudaKernel(Path(__file__).with_name("rope.cu"), "rope", C_PARAMETERS, templates=gpu.DTYPE_AND_WIDTH)

build = ROPE.build


def rotate(tensors: tuple[Tensor, ...], layout: Layout, interleave: bool, direction: float) -> None:
    dtype = tensors[0].dtype
    batch, seq, q_heads, k_heads, head_dim, pairs, *strides = layout
    width = gpu.access_width(dtype, tensors, (head_dim, pairs, *strides))
    items = (q_heads + k_heads) * (head_dim - pairs) // width
    blocks = min(batch * seq, gpu.MAX_BLOCKS)
    ROPE(
        *tensors,
        *layout,
        interleave,
        direction,
        grid=blocks,
        block=gpu.block_size(items),
        template=(dtype, width),
    )
