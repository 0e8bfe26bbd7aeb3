"""Launches rope_index.cu."""

from pathlib import Path
from typing import Any

import torch

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.indices.rope_index_host import C_PARAMETERS

FILL = CudaKernel(
    Path(__file__).with_name("rope_index.cu"),
    "rope_index",
    f"{C_PARAMETERS}, int64_t* counts, bool* misfit",
    templates=[True, False],
)


def fill(tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> bool:
    batch, seq = numbers[:2]
    counts, misfit = tensors[0].new_zeros(batch, 2), tensors[0].new_zeros((), dtype=torch.bool)
    threads = gpu.block_size(seq, 512)  # its shared memory holds no more
    if batch > 1:
        FILL(*tensors, *numbers, counts, misfit, grid=batch, block=threads, template=True)
        counts = counts.cumsum(0) - counts
    FILL(*tensors, *numbers, counts, misfit, grid=batch, block=threads, template=False)
    return not misfit.item()
