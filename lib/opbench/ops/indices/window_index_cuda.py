"""Launches window_index.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.common.grids import table_beside
from opbench.ops.indices.window_index_host import Table

FILL = CudaKernel(
    Path(__file__).with_name("window_index.cu"),
    "window_index",
    "int64_t* order, int32_t* bounds, int64_t* table, int64_t images, "
    "int64_t tokens, int64_t side, int64_t merge",
)


def fill(order: Tensor, bounds: Tensor, table: Table, tokens: int, side: int, merge: int) -> None:
    launch = gpu.one_thread_each(tokens)
    FILL(order, bounds, table_beside(order, table), len(table), tokens, side, merge, **launch)
