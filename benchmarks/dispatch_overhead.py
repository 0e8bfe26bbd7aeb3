"""What the proxy adds to an eager call, beside a bare forwarding `__call__` and `torch.library.custom_op`.

The proxy is `ops.rmsnorm` itself, with its `cpp` backend, checker and default order. Only the built kernel
is swapped for a function that does nothing, which is also what the other two call. A ratio is given both
of whole calls and with the cost of calling that function taken off. Exits 1 if either misses its target.
"""

import argparse
import random
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench import ops
from opbench.dispatch.runners import LazyRunner
from opbench.machine import host

MOST_OVER_FORWARDING, LEAST_UNDER_CUSTOM_OP = 5, 8
CALLS = 1000
RESULT = torch.empty(0)


def nothing(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return RESULT


class Forwarding:
    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **kwargs)


def microseconds(callers: dict[str, Any], rows: list[int], rounds: int) -> dict[str, list[float]]:
    """Of one call, in each round. Calls go through the shapes in turn, and callers in a random order."""
    inputs, weight = [torch.randn(count, 2048) for count in rows], torch.randn(2048)
    assert all(ops.rmsnorm.explain(x, weight, 1e-6).chosen == "cpp" for x in inputs)
    assert all(ops.rmsnorm(x, weight, 1e-6) is RESULT for x in inputs)
    inputs = (inputs * CALLS)[:CALLS]
    timers = {
        name: timeit.Timer("for x in xs: f(x, w, 1e-6)", globals={"f": caller, "xs": inputs, "w": weight})
        for name, caller in callers.items()
    }
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            times[name].append(1e6 * timers[name].timeit(1) / CALLS)
    return times


def ratios(times: dict[str, list[float]], over: str, under: str) -> tuple[float, float]:
    """Medians of the rounds' ratios: of whole calls, and of what they add to a direct one."""
    rounds = list(zip(times[over], times[under], times["direct"], strict=True))
    return (
        statistics.median(a / b for a, b, _ in rounds),
        statistics.median((a - direct) / (b - direct) for a, b, direct in rounds),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    backend = ops.rmsnorm.backends["cpp"]
    backend.runner = LazyRunner.ready(backend.descriptor, nothing)
    callers = {
        "direct": nothing,
        "forwarding": Forwarding(nothing),
        "proxy": ops.rmsnorm,
        "custom_op": torch.library.custom_op("overhead::nothing", nothing, mutates_args=()),
    }
    print(f"{host.device_name('cpu')}; torch {torch.__version__}; Python {sys.version.split()[0]}")
    met = True
    # The targets are for the first. The others show what a call pays for remembered routes that it misses.
    for title, rows in (("one shape", [1]), ("4 shapes in turn", [1, 2, 3, 4]), ("64 shapes", range(1, 65))):
        times = microseconds(callers, list(rows), rounds)
        above, below = ratios(times, "proxy", "forwarding"), ratios(times, "custom_op", "proxy")
        medians = ", ".join(f"{name} {statistics.median(each):.2f} µs" for name, each in times.items())
        print(f"{title}: {medians}")
        print(f"  proxy / forwarding: {above[0]:.1f} whole, {above[1]:.1f} added")
        print(f"  custom_op / proxy:  {below[0]:.1f} whole, {below[1]:.1f} added")
        if len(rows) == 1:
            met = max(above) <= MOST_OVER_FORWARDING and min(below) >= LEAST_UNDER_CUSTOM_OP
    print(
        f"Targets for one shape, at most {MOST_OVER_FORWARDING} and at least {LEAST_UNDER_CUSTOM_OP}: ",
        end="",
    )
    print("met" if met else "missed")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
