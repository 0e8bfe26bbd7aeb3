"""What the two Triton matmuls share: the choice and order of tiles, fp8 sums, and the loading of scales."""

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common.gpu import ceil_div, next_power_of_2

BAND = tl.constexpr(8)  # rows of tiles that are worked on together


@triton.jit
def tile_position(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's place among the tiles. Neighbours share operands, which then stay in L2."""
    in_band = BAND * tl.cdiv(n, BLOCK_N)
    first, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, BAND)
    return first + place % height, place // height


@triton.jit
def add_fp8_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`total + a @ b`, added outside the tensor cores, which keep fewer bits of an fp8 sum than float32.

    Only Hopper obeys `max_num_imprecise_acc`. On every card it stops Triton folding the add into the dot.
    """
    return total + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])


def tiling(m: int, n: int) -> tuple[int, dict[str, int]]:
    """The number of programs, and their options. With few rows, narrow tiles spread the weight's traffic."""
    block_m = fitted(m, 16, 128)
    block_n = fitted(n, 16, 128 if block_m == 128 else 64)
    options = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 8 if block_n == 128 else 4}
    return ceil_div(m, block_m) * ceil_div(n, block_n), options | {"num_stages": 3}


def fitted(size: int, least: int, most: int) -> int:
    """A side of a tile. `least` is what `tl.dot` needs."""
    return min(max(next_power_of_2(size), least), most)


def vector(values: Tensor | None) -> tuple[Tensor | None, int]:
    """Scales or a bias, and the step between channels: 0 where one number serves all."""
    if values is None:
        return None, 0
    flat = values.reshape(-1)
    return flat, 0 if len(flat) == 1 else flat.stride(0)
