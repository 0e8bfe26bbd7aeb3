"""The `cpp` backends of the index ops against transformers' own Qwen2.5-VL functions.

Target: at least 10 times as fast on each shape. Exits 1 on a miss. Needs transformers.
"""

import functools
import sys
from pathlib import Path

import torch

import opbench
from opbench import ops

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
import qwen

TARGET = 10
IMAGE = {"height": 16, "width": 16}  # 448 pixels square
PROMPT = {"batch": 1, "text": 64, "images": 0, "frames": 0, **IMAGE}
CASES = [
    (ops.get_rope_index, "one image", PROMPT | {"images": 1}),
    (ops.get_rope_index, "a video of 32 frames", PROMPT | {"frames": 32}),
    (ops.get_rope_index, "8 padded rows of 4 images", PROMPT | {"batch": 8, "images": 4, "padded": True}),
    (ops.get_window_index, "one image", {"images": 1, "frames": 1, **IMAGE}),
    (ops.get_window_index, "a video of 32 frames", {"images": 1, "frames": 32, **IMAGE}),
    (ops.get_window_index, "32 images", {"images": 32, "frames": 1, **IMAGE}),
]


def main():
    print(
        "| Op | Input | cpp (µs) | transformers (µs) | Speed-up | 95% interval |\n|---|---|--:|--:|--:|---|"
    )
    ratios = []
    for op, label, shape in CASES:
        args = op.spec.inputs(torch.int64, "cpu", **shape)
        assert op.explain(*args).chosen == "cpp"
        if op is ops.get_rope_index:
            theirs = functools.partial(qwen.rope_indexer(*args[-2:]), *args[:-2])
        else:
            theirs = functools.partial(qwen.get_window_index, *args)
        torch.testing.assert_close(op(*args), theirs(), rtol=0, atol=0)
        result = opbench.compare(functools.partial(op, *args), theirs, 1.0)
        ratios.append(result.ratio)
        (own_us, their_us), (low, high) = result.median_us, result.interval
        print(
            f"| {op.name} | {label} | {own_us:.1f} | {their_us:.0f} "
            f"| {result.ratio:.1f} | {low:.1f} to {high:.1f} |"
        )
    print(f"\nLowest: {min(ratios):.1f} (target: {TARGET})")
    return 0 if min(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
