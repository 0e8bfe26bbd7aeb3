"""The `cpp` backends against the faster of eager PyTorch and torch.compile, at Qwen2.5-VL-3B's widths.

Target, forward: at least 1.8 times as fast by geometric mean, and at 4096 tokens nowhere more than
10% slower. Exits 1 on a miss. Each ratio comes from `opbench.compare`: interleaved, steady allocator.
"""

import argparse
import functools
import itertools
import statistics
import sys

import torch

import opbench
from opbench import ops

MEAN_TARGET, LARGEST_SLOWDOWN = 1.8, 1.1
TOKENS = (1, 256, 4096)
DTYPES = (torch.float32, torch.bfloat16)
PEERS = ("pytorch", "torch_compile")
SHAPES = {
    "rmsnorm": lambda tokens: {"rows": tokens, "cols": 2048},
    "silu_and_mul": lambda tokens: {"rows": tokens, "cols": 11008},
    "rope": lambda tokens: {"batch": 1, "seq": tokens, "heads": 16, "kv_heads": 2, "head_dim": 128},
}


def against_faster_peer(name, dtype, tokens, budget):
    """The faster peer's name, and its comparison with cpp: the ratio is its time over cpp's."""
    op = getattr(ops, name)
    args = op.spec.inputs(dtype, "cpu", **SHAPES[name](tokens))
    calls = {backend: functools.partial(op.call_with_backend, backend, *args) for backend in ("cpp", *PEERS)}
    for peer in PEERS:
        torch.testing.assert_close(calls["cpp"](), calls[peer]())
    results = {peer: opbench.compare(calls["cpp"], calls[peer], budget) for peer in PEERS}
    return min(results.items(), key=lambda item: item[1].ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each comparison")
    budget = parser.parse_args().budget
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Op | dtype | Tokens | cpp (µs) | Faster peer | Peer (µs) | Speed-up | 95% interval |")
    print("|---|---|--:|--:|---|--:|--:|---|")
    speedups = {}
    for name, dtype, tokens in itertools.product(SHAPES, DTYPES, TOKENS):
        peer, result = against_faster_peer(name, dtype, tokens, budget)
        speedups[name, dtype, tokens] = result.ratio
        (own_us, peer_us), (low, high) = result.median_us, result.interval
        print(
            f"| {name} | {str(dtype).removeprefix('torch.')} | {tokens} | {own_us:.1f} | {peer} "
            f"| {peer_us:.1f} | {result.ratio:.2f} | {low:.2f} to {high:.2f} |",
            flush=True,
        )
    mean = statistics.geometric_mean(speedups.values())
    worst = min(speedup for (_, _, tokens), speedup in speedups.items() if tokens == max(TOKENS))
    print(f"\nGeometric mean: {mean:.2f} (target: {MEAN_TARGET})")
    print(f"Lowest at {max(TOKENS)} tokens: {worst:.2f} (target: {1 / LARGEST_SLOWDOWN:.2f})")
    return 0 if mean >= MEAN_TARGET and worst >= 1 / LARGEST_SLOWDOWN else 1


if __name__ == "__main__":
    sys.exit(main())
