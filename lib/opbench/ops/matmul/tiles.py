"""The launch configurations of the Triton matmul. They are reasoned, not measured."""

from opbench.ops.common.gpu import next_power_of_2

# `block_k` counts 16-bit elements. Float32 takes half as many, so that a stage keeps its size in bytes.
CONFIGS = [
    # Few rows, as in decoding: many programs and a deep pipeline stream `b`.
    {"block_m": 16, "block_n": 64, "block_k": 128, "warps": 4, "stages": 4},
    # Too few large tiles to fill the card. 64 rows are the least that Hopper's warp-group product takes.
    {"block_m": 64, "block_n": 64, "block_k": 64, "warps": 4, "stages": 4},
]


def default_tile(m: int, n: int) -> dict[str, int]:
    """Choose a tile as large as the result and the registers allow: 128 by 256 spills."""
    block_m, block_n = (min(max(next_power_of_2(size), 16), 128) for size in (m, n))
    # Where Triton cannot see that rows are aligned, it holds an address for each element that it stores.
    if n % 16 and block_m >= 64:
        block_n = min(block_n, 64)
    warps = 8 if block_m == 128 else 4
    return {"block_m": block_m, "block_n": block_n, "block_k": 64, "warps": warps, "stages": 3}
