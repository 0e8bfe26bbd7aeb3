"""The launch configurations of the Triton matmul. They are reasoned, not measured."""

# `block_k` counts 16-bit elements. Float32 takes half as many, so that a stage keeps its size in bytes.
DEFAULT = {"block_m": 128, "block_n": 128, "block_k": 64, "warps": 8, "stages": 3}
CONFIGS = [
    # Few rows, as in decoding: many programs and a deep pipeline stream `b`.
    {"block_m": 16, "block_n": 64, "block_k": 128, "warps": 4, "stages": 4},
    # Too few large tiles to fill the card. 64 rows are the least that Hopper's warp-group product takes.
    {"block_m": 64, "block_n": 64, "block_k": 64, "warps": 4, "stages": 4},
    # Large products: the most arithmetic for each byte loaded.
    {"block_m": 128, "block_n": 256, "block_k": 64, "warps": 8, "stages": 3},
]
