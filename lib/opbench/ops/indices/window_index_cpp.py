"""Calls window_index.cpp."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CppKernel
from opbench.ops.common.grids import table_on_host
from opbench.ops.indices.window_index_host import Table

FILL = CppKernel(
    Path(__file__).with_name("window_index.cpp"),
    "window_index",
    "int64_t* order, int32_t* bounds, uint64_t table, int64_t images, "
    "int64_t tokens, int64_t side, int64_t merge",
)


def fill(order: Tensor, bounds: Tensor, table: Table, tokens: int, side: int, merge: int) -> None:
    numbers = table_on_host(table)
    FILL(order, bounds, numbers.buffer_info()[0], len(table), tokens, side, merge)
