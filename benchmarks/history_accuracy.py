"""How often steps and regressions are found in simulated nights, and how often they are invented.

    python benchmarks/history_accuracy.py [--seeds 200] [--first-seed 0]

A history is 60 nights of 144 series: 48 cases of three backends. For each kind of noise and each seed:
- placed: a 10% step, planted in one series at a night from 6 to 54, is found within one night;
- in range: the commit range given for it holds the true night;
- false steps: the same history without the step shows any step in any series;
- diff finds: the last two nights, with one backend's 48 rows 30% slower, show a slower row of it;
- false diffs: the last two nights, unchanged, show any slower row; "cold" is without the earlier nights.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from opbench.changes import trends, unpaired
from opbench.store.series import KEYS, Series

NIGHTS, STEP, SLOWDOWN, SIGMA = 60, 1.10, 1.30, 0.02
CASES = itertools.product(["op"], ["pytorch", "torch_compile", "cpp"], ["float32"], ["cpu"], range(48))
SERIES = pd.DataFrame([(*case, "default", "forward", "wall") for case in CASES], columns=KEYS["timings"])
SHAPE = (NIGHTS, len(SERIES))

Noise = Callable[[np.random.Generator], np.ndarray]


def normal(random: np.random.Generator) -> np.ndarray:
    return random.normal(0, SIGMA, SHAPE)


def heavy_tails(random: np.random.Generator) -> np.ndarray:
    """Student's t with 3 degrees of freedom: a deviation of 3.5%."""
    return SIGMA * random.standard_t(3, SHAPE)


def outliers(random: np.random.Generator) -> np.ndarray:
    """One value in twenty is 10% to 100% slow."""
    return (random.random(SHAPE) < 0.05) * np.log(random.uniform(1.1, 2, SHAPE))


def slow_nights(random: np.random.Generator) -> np.ndarray:
    """The machine varies by 3%, and is 10% to 60% slow one night in ten. Series feel it unequally."""
    nights = random.normal(0, 0.03, NIGHTS) + (random.random(NIGHTS) < 0.1) * np.log(
        random.uniform(1.1, 1.6, NIGHTS)
    )
    return nights[:, None] * random.uniform(0.7, 1.3, len(SERIES))


def wander(random: np.random.Generator) -> np.ndarray:
    """Each night keeps half of the last one's deviation."""
    values = normal(random) * np.sqrt(0.75)
    for night in range(1, NIGHTS):
        values[night] += 0.5 * values[night - 1]
    return values


def two_speeds(random: np.random.Generator) -> np.ndarray:
    """A tenth of the series are 25% slower in three runs of ten, as with an unlucky alignment."""
    return (random.random(len(SERIES)) < 0.1) * (random.random(SHAPE) < 0.3) * np.log(1.25)


def gaps(random: np.random.Generator) -> np.ndarray:
    """One value in twenty is missing."""
    return np.where(random.random(SHAPE) < 0.05, np.nan, 0)


KINDS: dict[str, list[Noise]] = {
    "normal, 2%": [normal],
    "normal, 4%": [normal] * 4,
    "heavy tails": [heavy_tails],
    "outliers": [normal, outliers],
    "slow nights": [normal, slow_nights],
    "wander": [wander],
    "two speeds": [normal, two_speeds],
    "tails, outliers, slow nights, gaps": [heavy_tails, outliers, slow_nights, gaps],
}


def trial(parts: list[Noise], seed: int) -> dict[str, bool]:
    random = np.random.default_rng(seed)
    clean = np.exp(sum(part(random) for part in parts)) * random.uniform(5, 5000, len(SERIES))
    column, night = random.integers(len(SERIES)), random.integers(6, 55)
    planted = clean.copy()
    planted[night:, column] *= STEP
    found = trends.timeline_of(Series(SERIES, planted)).steps
    found = found[(found["column"] == column) & (found["ratio"] > 1)]
    is_cpp = (SERIES["backend"] == "cpp").to_numpy()
    return {
        "placed": ((found["at"] - night).abs() <= 1).any(),
        "found": len(found) > 0,
        "in range": ((found["last_old"] < night) & (night <= found["first_new"])).any(),
        "false steps": len(trends.timeline_of(Series(SERIES, clean)).steps) > 0,
        "diff finds": "cpp" in slower(clean[:-1], clean[-1] * np.where(is_cpp, SLOWDOWN, 1)),
        "false diffs": bool(slower(clean[:-1], clean[-1])),
        "cold: finds": "cpp" in slower(clean[-2:-1], clean[-1] * np.where(is_cpp, SLOWDOWN, 1)),
        "cold: false": bool(slower(clean[-2:-1], clean[-1])),
    }


def slower(past: np.ndarray, tonight: np.ndarray) -> set[str]:
    both = np.isfinite(past[-1] * tonight)
    rows = SERIES.assign(before_us=past[-1], after_us=tonight, error=0.005)[both]
    judged = unpaired.judge(rows, past[:, both], unpaired.THRESHOLD).rows
    return set(judged.loc[judged["verdict"] == "slower", "backend"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    totals = {name: Counter[str]() for name in KINDS}
    for name, parts in KINDS.items():
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            totals[name].update({what: int(happened) for what, happened in trial(parts, seed).items()})
    print(f"Of {options.seeds} seeds:")
    print(pd.DataFrame(totals).T.to_string())


if __name__ == "__main__":
    main()
