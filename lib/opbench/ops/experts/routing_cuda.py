"""Launches routing.cu."""

import functools
from pathlib import Path
from typing import Any

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.experts.routing_host import (
    COMBINE_PARAMETERS,
    SPREAD_PARAMETERS,
    sort_then,
    template_of,
    with_places,
)

SOURCE = Path(__file__).with_name("routing.cu")
SPREAD = CudaKernel(SOURCE, "routing_spread", SPREAD_PARAMETERS, templates=gpu.DTYPES_AND_WIDTH)
COMBINE = CudaKernel(SOURCE, "routing_combine", COMBINE_PARAMETERS, templates=gpu.DTYPES_AND_WIDTH)


def _launch(kernel: CudaKernel, tensors: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
    source, tokens, cols = tensors[0], sizes[0], sizes[3]
    width = gpu.access_width(source.dtype, (source, *tensors[3:5]), sizes[3:])
    blocks, threads = min(tokens, gpu.MAX_BLOCKS), gpu.block_size(cols // width)
    kernel(
        *with_places(tensors, sizes),
        *sizes,
        grid=blocks,
        block=threads,
        template=(*template_of(tensors), width),
    )


spread = functools.partial(_launch, SPREAD)
combine = functools.partial(_launch, COMBINE)
sort_and_spread = functools.partial(sort_then, spread)
