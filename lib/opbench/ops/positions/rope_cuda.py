"""Launches rope.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.positions.rope_host import C_PARAMETERS, Layout

TEMPLATES = [(*pair, interleave) for pair in gpu.DTYPE_AND_WIDTH for interleave in (False, True)]
ROPE = CudaKernel(Path(__file__).with_name("rope.cu"), "rope", C_PARAMETERS, templates=TEMPLATES)


def rotate(tensors: tuple[Tensor, ...], layout: Layout, interleave: bool, direction: float) -> None:
    dtype = tensors[0].dtype
    batch, seq, q_heads, k_heads, head_dim, pairs, *sections_and_strides = layout
    width = gpu.access_width(dtype, tensors, (head_dim, pairs, *sections_and_strides))
    items = (q_heads + k_heads) * max(pairs, head_dim - 2 * pairs) // width
    blocks = min(batch * seq, gpu.MAX_BLOCKS)
    template = (dtype, width, interleave)
    ROPE(*tensors, *layout, direction, grid=blocks, block=gpu.block_size(items), template=template)
