"""How often `opbench.compare` and `torch.utils.benchmark` get a known ratio right, idle and under load.

    python benchmarks/timer_accuracy.py                       # every condition, about ten minutes
    python benchmarks/timer_accuracy.py --load bursty --slowdown 5

Both timers get the same functions, thread count and budget, and take turns. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import benchmark

import opbench

STEPS = 100  # one step more is 1% slower
BURST_SECONDS = (0.05, 0.6)


@dataclass
class Trial:
    ours: "opbench.timing.Comparison"
    peer_ratio: float


def workload(steps: int, tensors: list[torch.Tensor]):
    """The same kernel on the same memory `steps` times, so that the true ratio is a ratio of counts."""
    x, y, out = tensors

    def run() -> None:
        for _ in range(steps):
            torch.addcmul(x, x, y, out=out)

    return run


def stream_memory(seed: int, started, parent: int) -> None:
    """Copy 128 MB over and over for a burst, rest for as random a time, and repeat."""
    rng = random.Random(seed)
    source, target = np.ones(16 << 20), np.ones(16 << 20)
    started.release()
    while os.getppid() == parent:
        end = time.monotonic() + rng.uniform(*BURST_SECONDS)
        while time.monotonic() < end:
            np.copyto(target, source)
        time.sleep(rng.uniform(*BURST_SECONDS))


@contextlib.contextmanager
def background(load: str):
    context = multiprocessing.get_context("spawn")
    started = context.Semaphore(0)
    processes = [
        context.Process(
            target=stream_memory, args=(random.getrandbits(32), started, os.getpid()), daemon=True
        )
        for _ in range(2 if load == "bursty" else 0)
    ]
    for process in processes:
        process.start()
    try:
        for _ in processes:
            if not started.acquire(timeout=120):
                raise RuntimeError("the load did not start")
        yield
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("the load ended early")
    finally:
        for process in processes:
            process.terminate()
            process.join()


def peer_ratio(f, g, budget: float, threads: int) -> float:
    timers = [benchmark.Timer("run()", globals={"run": run}, num_threads=threads) for run in (f, g)]
    of_f, of_g = (timer.blocked_autorange(min_run_time=budget / 2).median for timer in timers)
    return of_g / of_f


def run_trials(slowdown: int, options: argparse.Namespace) -> list[Trial]:
    tensors = [torch.randn(options.elements) for _ in range(3)]
    f, g = workload(STEPS, tensors), workload(STEPS + slowdown, tensors)
    return [
        Trial(
            opbench.compare(f, g, budget=options.budget, threads=options.threads),
            peer_ratio(f, g, options.budget, options.threads),
        )
        for _ in range(options.trials)
    ]


def report(load: str, slowdown: int, trials: list[Trial]) -> list[str]:
    """Print one table row, and return the targets that it misses."""
    truth, count = 1 + slowdown / STEPS, len(trials)
    verdicts = [trial.ours.verdict for trial in trials]
    same, faster, slower, unsure = map(verdicts.count, ("same", "faster", "slower", "inconclusive"))
    covered = sum(trial.ours.interval[0] <= truth <= trial.ours.interval[1] for trial in trials)
    error = np.percentile([abs(trial.ours.ratio / truth - 1) for trial in trials], 95)
    peer_error = np.percentile([abs(trial.peer_ratio / truth - 1) for trial in trials], 95)
    cells = (load, f"{slowdown}%", same, faster, slower, unsure, covered, f"{error:.2%}", f"{peer_error:.1%}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    targets = {
        "identical work called different at most 3% of the time": slowdown or faster + slower <= 0.03 * count,
        "the interval covers 1 at least 88% of the time": slowdown or covered >= 0.88 * count,
        "a 5% slowdown found at least 95% of the time": slowdown != 5 or slower >= 0.95 * count,
        "an error at most a tenth of the peer's": load == "idle" or error <= peer_error / 10,
    }
    return [f"{load}, {slowdown}%: {target}" for target, met in targets.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--load", nargs="+", choices=["idle", "bursty"], default=["idle", "bursty"])
    parser.add_argument("--slowdown", nargs="+", type=int, default=[0, 5, 3], help="percent")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--budget", type=float, default=0.5, help="seconds a comparison")
    parser.add_argument("--threads", type=int, default=1, help="1 is torch.utils.benchmark's default")
    parser.add_argument("--elements", type=int, default=16384, help="of each of three float32 tensors")
    options = parser.parse_args()

    print("| Load | Planted | same | faster | slower | inconclusive | Covers truth | p95 error | Peer's |")
    print("|---" * 9 + "|")
    missed = []
    for load in options.load:
        with background(load):
            for slowdown in options.slowdown:
                missed += report(load, slowdown, run_trials(slowdown, options))
    for target in missed:
        print(f"MISSED {target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
