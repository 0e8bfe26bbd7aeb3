"""Launching Triton kernels."""

from typing import Any

import torch
import triton

from opbench.jit.emulator import session
from opbench.ops.common.gpu import next_power_of_2

TILE_ELEMENTS = 2048  # 16 a thread with four warps
MAX_BLOCK_ROWS = 256  # each row costs its thread registers for 64-bit addresses


def require_driver() -> None:
    """Raise now if Triton cannot launch here: its driver needs a C compiler and Python's headers."""
    if not session.current():
        triton.runtime.driver.active.get_current_target()


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Triton launches on the current device, so make that the device of the first argument."""
    with torch.cuda.device(args[0].get_device()):
        kernel[(programs,)](*args, **options)


def tile(cols: int, max_cols: int = TILE_ELEMENTS) -> dict[str, int]:
    """A program's tile: as much of a row as fits, and several rows when they are narrow."""
    block_cols = min(next_power_of_2(cols), max_cols)
    block_rows = min(MAX_BLOCK_ROWS, max(1, TILE_ELEMENTS // block_cols))
    warps = min(16, max(4, block_cols // 512))
    return {"BLOCK_ROWS": block_rows, "BLOCK_COLS": block_cols, "num_warps": warps}
