"""rot_pos_emb in Triton. A program writes the angles of several patches."""

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.grids import table_beside
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.positions.rot_pos_emb_host import Table


@triton.jit(do_not_specialize=["images", "bisections", "patches"])
def rot_pos_emb(  # type: ignore[no-untyped-def]
    inv_freq_ptr, out_ptr, table_ptr, images, bisections, patches,
    FREQS: tl.constexpr, MERGE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    patch = indices(tl.program_id(0), BLOCK_ROWS)[:, None]
    image = tl.zeros((BLOCK_ROWS, 1), tl.int64)
    for bit in range(bisections):
        later = tl.minimum(image + (1 << (bisections - 1 - bit)), images - 1)
        image = tl.where(tl.load(table_ptr + 3 * later) <= patch, later, image)
    entry = table_ptr + 3 * image
    height, width = tl.load(entry + 1), tl.load(entry + 2)
    number = (patch - tl.load(entry)) % (height * width)
    square, corner, across = number // (MERGE * MERGE), number % (MERGE * MERGE), width // MERGE
    row = (square // across * MERGE + corner // MERGE).to(tl.float32)
    col = (square % across * MERGE + corner % MERGE).to(tl.float32)
    for start in range(0, 2 * FREQS, BLOCK_COLS):
        angle = start + tl.arange(0, BLOCK_COLS)[None, :]
        inv_freq = load_float32(inv_freq_ptr + angle % FREQS, angle < 2 * FREQS)
        mask = (patch < patches) & (angle < 2 * FREQS)
        tl.store(out_ptr + patch * (2 * FREQS) + angle, tl.where(angle < FREQS, row, col) * inv_freq, mask)


def angles(inv_freq: Tensor, out: Tensor, table: Table, merge: int) -> None:
    patches, width = out.shape
    shape, images = tile(width), len(table)
    args = (inv_freq, out, table_beside(out, table), images, images.bit_length(), patches, width // 2, merge)
    launch(rot_pos_emb, gpu.ceil_div(patches, shape["BLOCK_ROWS"]), *args, **shape)
