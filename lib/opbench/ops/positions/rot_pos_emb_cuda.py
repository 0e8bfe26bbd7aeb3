"""Launches rot_pos_emb.cu."""

from pathlib import Path

from torch import Tensor

from opbench.jit import CudaKernel
from opbench.ops.common import gpu
from opbench.ops.common.grids import table_beside
from opbench.ops.positions.rot_pos_emb_host import Table

ANGLES = CudaKernel(
    Path(__file__).with_name("rot_pos_emb.cu"),
    "rot_pos_emb",
    "T* inv_freq, T* out, int64_t* table, int64_t images, int64_t patches, int64_t width, int64_t merge",
    templates=gpu.DTYPE_AND_WIDTH,
)


def angles(inv_freq: Tensor, out: Tensor, table: Table, merge: int) -> None:
    width = gpu.access_width(out.dtype, (out,), out.shape[1:])
    args = (inv_freq, out, table_beside(out, table), len(table), *out.shape, merge)
    ANGLES(*args, **gpu.one_thread_each(out.numel() // width), template=(out.dtype, width))
