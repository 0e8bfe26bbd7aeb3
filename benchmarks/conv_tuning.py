"""After `opbench tune`, dispatch against the fastest convolution algorithm, on ResNet-50's layers.

Target, on the CPU: within 5% on each distinct layer shape. Exits 1 on a miss. The table comes from a real
`opbench run`; each ratio is then measured afresh by `opbench.compare`, against an algorithm's bare runner.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import opbench
from opbench import ops

TARGET = 1.05
THRESHOLD = "1%"  # at the default, 5%, tune keeps an algorithm that is that much slower
OPS = ("conv2d", "conv2d_input_grad", "conv2d_filter_grad")
ALGORITHMS = ("vendor", "vendor[layout=nchw]", "vendor[layout=nhwc]", "im2col")


def resnet50_layers():
    """(channels, filters, input size, kernel, stride), with the stride on each block's 3 by 3 layer."""
    layers, channels, size = [(3, 64, 224, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        small, wide = size // stride, 4 * width
        layers += [(channels, width, size, 1, 1), (width, width, size, 3, stride), (width, wide, small, 1, 1)]
        layers += [(channels, wide, size, 1, stride), (wide, width, small, 1, 1), (width, width, small, 3, 1)]
        channels, size = wide, small
    return list(dict.fromkeys(layers))


def shape_of(layer, batch):
    channels, filters, size, kernel, stride = layer
    image = {"batch": batch, "channels": channels, "height": size, "width": size}
    return image | {"filters": filters, "kernel": kernel, "stride": stride, "padding": kernel // 2}


def tune(names, shapes, folder, budget):
    params = {
        "ops": names,
        "backends": ALGORITHMS,
        "dtypes": "float32",
        "device": "cpu",
        "budget": budget,
        "shapes": dict.fromkeys(names, shapes),
        "check_shapes": {name: [] for name in names},
        "variants": {name: {"channels_last": False} for name in names},
    }
    (folder / "resnet50.json").write_text(json.dumps(params))
    for command in (
        ["run", folder / "resnet50.json", "--results", folder],
        ["tune", folder / "latest", "-o", folder / "tuning.json", "--threshold", THRESHOLD],
    ):
        subprocess.run([sys.executable, "-m", "opbench", *command], check=True, stdout=sys.stderr)
    opbench.load_tuning(folder / "tuning.json")


def against_fastest(op, args, budget):
    """The fastest algorithm, and its comparison with dispatch: the ratio is dispatch's time over its own."""
    runners = {name: functools.partial(op.runner(name).get(), *args) for name in ALGORITHMS}
    results = {name: opbench.compare(run, lambda: op(*args), budget) for name, run in runners.items()}
    # The largest of four noisy ratios leans high, so that one is measured again.
    fastest = max(results, key=lambda name: results[name].ratio)
    return (fastest, opbench.compare(runners[fastest], lambda: op(*args), 2 * budget)), results["vendor"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for a layer, to tune and to judge")
    given = parser.parse_args()
    layers = resnet50_layers()
    with tempfile.TemporaryDirectory() as folder:
        tune(given.ops, [shape_of(layer, given.batch) for layer in layers], Path(folder), given.budget)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32, batch {given.batch}\n")
    print("| Op | Layer | Dispatched | Fastest | Fastest (µs) | Dispatch over it | 95% interval |")
    print("|---|---|---|---|--:|--:|---|")
    summaries, misses = [], 0
    for name in given.ops:
        op, ratios, gains = getattr(ops, name), [], []
        for layer in layers:
            args = op.spec.inputs(torch.float32, "cpu", **shape_of(layer, given.batch))
            (fastest, result), untuned = against_fastest(op, args, given.budget / len(ALGORITHMS))
            ratios.append(result.ratio)
            gains.append(1 / untuned.ratio)
            low, high = result.interval
            described = "{} to {} at {}, kernel {}, stride {}".format(*layer)
            print(
                f"| {name} | {described} | {op.explain(*args).chosen} | {fastest} "
                f"| {result.median_us[0]:.0f} | {result.ratio:.3f} | {low:.3f} to {high:.3f} |",
                flush=True,
            )
        within = sum(ratio <= TARGET for ratio in ratios)
        misses += len(layers) - within
        summaries.append(
            f"{name}: {within} of {len(layers)} within {TARGET}, worst {max(ratios):.3f}; "
            f"{statistics.geometric_mean(gains):.2f} times as fast as untuned, by geometric mean"
        )
    print("", *summaries, sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
