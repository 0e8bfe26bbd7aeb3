"""The `cpp` backends against the faster of eager PyTorch and torch.compile, at real models' widths.

Targets, in float32 and bfloat16, forward and forward plus backward. At 1 and 256 tokens: twice as fast by
geometric mean. Beyond the cache: nowhere more than 10% slower, and forward at 70% of a copy's bandwidth.
Exits 1 on a miss. Each ratio comes from `opbench.compare`: interleaved, with a steady allocator.
"""

import argparse
import functools
import itertools
import statistics
import sys
import timeit

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import opbench
from opbench import ops
from opbench.targets.arguments import with_gradients

MEAN_TARGET, LARGEST_SLOWDOWN, COPY_SHARE = 2.0, 1.1, 0.7
LARGE = "large"
DTYPES = (torch.float32, torch.bfloat16)
HEADS = {"batch": 1, "heads": 16, "kv_heads": 2, "head_dim": 128}
# Qwen2.5-VL-3B, its vision tower for layernorm and rot_pos_emb, and Qwen3-30B-A3B's experts.
SHAPES = {
    "rmsnorm": lambda n: {"rows": n, "cols": 2048},
    "add_rmsnorm": lambda n: {"rows": n, "cols": 2048},
    "layernorm": lambda n: {"rows": n, "cols": 1280},
    "silu_and_mul": lambda n: {"rows": n, "cols": 11008},
    "rope": lambda n: {"seq": n, **HEADS},
    "m_rope": lambda n: {"seq": n, **HEADS},
    "rot_pos_emb": lambda n: {"images": 1, "frames": -(-n // 256), "height": min(n, 16), "width": min(n, 16)},
    "permute": lambda n: {"tokens": n, "cols": 2048, "topk": 8, "experts": 128},
    "unpermute": lambda n: {"tokens": n, "cols": 2048, "topk": 8},
    "cross_entropy": lambda n: {"rows": n, "classes": 151936},
}
# Where PyTorch has a function of its own, that counts as eager too.
OWN_FUNCTIONS = {
    "rmsnorm": lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    "layernorm": lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "cross_entropy": lambda logits, target, *_: functional.cross_entropy(logits, target),
}


def make_inputs(op, dtype, tokens, large_bytes):
    if tokens == LARGE:
        sample = op.spec.bytes_moved(*op.spec.inputs(dtype, "cpu", **SHAPES[op.name](256)))
        tokens = 256 * -(-large_bytes // sample)
    return op.spec.inputs(dtype, "cpu", **SHAPES[op.name](tokens))


def call_of(function, args, backward):
    if not backward:
        return functools.partial(function, *args)
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    results = tree_leaves(function(*args))
    count = sum(result.requires_grad for result in results)  # those come first
    upstream = [torch.ones_like(result) for result in results[:count]]

    def forward_and_backward():
        result = function(*args)
        return torch.autograd.grad(result[:count] if type(result) is tuple else result, leaves, upstream)

    return forward_and_backward


def against_faster_peer(op, args, backward, budget):
    """The faster peer's name, and its comparison with cpp: the ratio is its time over cpp's.

    cpp is called through the op, as a model would call it. The peers are called bare.
    """
    args = with_gradients(op, args) if backward else args
    assert op.explain(*args).chosen == "cpp"
    torch.compiler.reset()
    reference = op.backends["pytorch"].loader()
    peers = {"eager": reference, "compile": torch.compile(reference, fullgraph=True, dynamic=False)}
    peers |= {"torch.nn": OWN_FUNCTIONS[op.name]} if op.name in OWN_FUNCTIONS else {}
    calls = {name: call_of(function, args, backward) for name, function in peers.items()}
    torch.testing.assert_close(op(*args), reference(*args))
    rough = {name: min(timeit.repeat(call, number=1, repeat=3)) for name, call in calls.items()}
    close = [name for name in calls if rough[name] < 0.02 or rough[name] < 2 * min(rough.values())]
    results = {name: opbench.compare(call_of(op, args, backward), calls[name], budget) for name in close}
    return min(results.items(), key=lambda item: item[1].ratio)


def share_of_copy(op, args, budget):
    """The op's bandwidth over that of a copy that moves as many bytes, and the copy's in GB/s."""
    source, target = torch.ones(2, op.spec.bytes_moved(*args) // 8)
    result = opbench.compare(functools.partial(op, *args), functools.partial(target.copy_, source), budget)
    return result.ratio, 2 * source.nbytes / result.median_us[1] / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(SHAPES))
    parser.add_argument("--budget", type=float, default=0.5, help="seconds for each comparison")
    parser.add_argument("--large-mib", type=int, default=128, help="least bytes moved by a large shape")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads. Speed-up, and over which peer\n")
    print("| Op | dtype | 1 token | + backward | 256 | + backward | Large | + backward | Share of copy |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    small, large, copies = [], [], []
    for name, dtype in itertools.product(options.ops, DTYPES):
        op, cells = getattr(ops, name), []
        for tokens in (1, 256, LARGE):
            args = make_inputs(op, dtype, tokens, options.large_mib << 20)
            for backward in (False, True):
                peer, result = against_faster_peer(op, args, backward, options.budget)
                (large if tokens == LARGE else small).append(result.ratio)
                cells.append(f"{result.ratio:.2f} {peer[0]}")
        copies.append(share_of_copy(op, args, options.budget))
        label = str(dtype).removeprefix("torch.")
        print(f"| {name} | {label} | {' | '.join(cells)} | {copies[-1][0]:.0%} |", flush=True)
    mean, (shares, rates) = statistics.geometric_mean(small), zip(*copies, strict=True)
    print("\ne: the eager reference, c: torch.compile, t: the function in torch.nn.functional")
    print(f"Geometric mean at 1 and 256 tokens: {mean:.2f} (target: {MEAN_TARGET})")
    print(f"Lowest on large shapes: {min(large):.2f} (target: {1 / LARGEST_SLOWDOWN:.2f})")
    print(f"Lowest share of copy: {min(shares):.0%} (target: {COPY_SHARE:.0%})")
    print(f"Median copy: {statistics.median(rates):.0f} GB/s")
    return (
        0 if mean >= MEAN_TARGET and min(large) >= 1 / LARGEST_SLOWDOWN and min(shares) >= COPY_SHARE else 1
    )


if __name__ == "__main__":
    sys.exit(main())
