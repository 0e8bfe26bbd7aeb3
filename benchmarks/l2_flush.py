"""Three ways to give a timed call a cold L2: write a large buffer, read one, or rotate the call's own.

Each times the same copy. Rotation runs no flush, and its long run of calls pays for its own writes, so it is
the standard for the other two. opbench reads. Needs a GPU, and has no target.
"""

import functools
import statistics
import sys

import torch

from opbench.timing.gpu import Gpu
from opbench.timing.gpu_clocks import LONGEST_HOLD, held_sample

SHARES_OF_L2 = (1 / 16, 1 / 4, 1, 4)  # what one copy reads and writes
HOLD_SECONDS = 2e-3


def compare_flushes(shares=SHARES_OF_L2, samples=20):
    """A row for each size and method: `method`, `bytes_moved`, `median_us`, `gb_per_s`, `over_rotation`."""
    gpu = Gpu()
    scrub = torch.empty(2 * gpu.l2_bytes, dtype=torch.uint8, device="cuda")
    rows = []
    for share in shares:
        moved = int(share * gpu.l2_bytes) // 1024 * 1024
        pairs = torch.rand(max(2, round(4 / share)), 2, moved // 8, device="cuda")
        copies = [functools.partial(target.copy_, source) for source, target in pairs]
        methods = {
            "write": (scrub.zero_, copies[:1]),
            "read": (gpu.flush_l2, copies[:1]),
            "rotation": (functools.partial(run_all, copies), copies),
        }
        rounds = [[seconds_a_call(gpu, *method) for method in methods.values()] for _ in range(samples)]
        medians = dict(zip(methods, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        rows += [
            {
                "method": method,
                "bytes_moved": moved,
                "median_us": 1e6 * seconds,
                "gb_per_s": moved / seconds / 1e9,
                "over_rotation": seconds / medians["rotation"],
            }
            for method, seconds in medians.items()
        ]
    return rows


def run_all(calls):
    for call in calls:
        call()


def seconds_a_call(gpu, prepare, calls):
    """Device time after `prepare()`. A sample with launch gaps is taken again behind a longer hold."""
    hold = HOLD_SECONDS
    while True:
        prepare()
        seconds, held = held_sample(gpu, calls, hold, flush=False)
        if held or hold >= LONGEST_HOLD:
            return seconds / len(calls)
        hold *= 3


def main():
    if not torch.cuda.is_available():
        print("This needs a GPU.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}\n")
    print("| MiB moved | Method | µs | GB/s | Over rotation |\n|--:|---|--:|--:|--:|")
    for row in compare_flushes():
        print(
            f"| {row['bytes_moved'] / 2**20:.1f} | {row['method']} | {row['median_us']:.1f} "
            f"| {row['gb_per_s']:,.0f} | {row['over_rotation']:.2f} |"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
