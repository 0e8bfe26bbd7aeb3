"""How often steps and regressions are found in runs of unchanged code, and how often they are invented.

    python benchmarks/history_accuracy.py [--seeds 200] [--first-seed 0] [--recorded FILE] [--first-run 45]

A simulated history is 60 nights of 144 series: 48 cases of three backends. A recorded one is the timings of
`record_timings.py`, up to each run from `--first-run` on. Figures are percentages of the histories:
- placed: a step, planted in one series, is found within one night. It is 10%, or 30% in recorded timings;
- in range: the commit range given for it holds the true night;
- false step: the same history without the step shows any step in any series;
- false, N: `diff` of the last two nights, unchanged and after N earlier moves, shows any slower row;
- backend, N: with one op's `cpp` 30% slower on the last night, it shows a slower row of that;
- row, 30: likewise with one row twice as slow.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from opbench.changes import trends, unpaired
from opbench.store.series import KEYS, Series

RECORDED = Path(__file__).with_name("recorded_timings.parquet")
NIGHTS, SLOWDOWN, SIGMA = 60, 1.30, 0.02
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


@dataclass(frozen=True)
class Nights:
    keys: pd.DataFrame
    medians: np.ndarray  # a row for each night, and a column for each key
    errors: np.ndarray  # of their logarithms

    def slower(self, earlier: int, factors: np.ndarray | float = 1) -> np.ndarray:
        """Which series `diff` calls slower, with the last night's times multiplied by `factors`."""
        past, tonight = self.medians[-2 - earlier : -1], self.medians[-1] * factors
        both = np.isfinite(past[-1] * tonight)
        rows = self.keys.assign(before_us=past[-1], after_us=tonight, error=np.hypot(*self.errors[-2:]))
        judged = unpaired.judge(rows[both], past[:, both], unpaired.THRESHOLD).rows
        return self.keys.index.isin(judged.index[judged["verdict"] == "slower"])

    def finds(self, earlier: int, series: np.ndarray, factor: float) -> bool:
        return bool(self.slower(earlier, np.where(series, factor, 1))[series].any())

    def one_backend(self, random: np.random.Generator) -> np.ndarray:
        op = random.choice(self.keys["op"].unique())
        return ((self.keys["op"] == op) & (self.keys["backend"] == "cpp")).to_numpy()


def simulated(kind: str, seed: int) -> Nights:
    random = np.random.default_rng(seed)
    medians = np.exp(sum(part(random) for part in KINDS[kind])) * random.uniform(5, 5000, len(SERIES))
    return Nights(SERIES, medians, np.full(SHAPE, 0.0035))


def recorded(file: Path, first_run: int) -> Iterator[Nights]:
    rows = pd.read_parquet(file)
    rows["error"] = np.log(rows["high_us"] / rows["low_us"]) / (2 * 1.96)
    table = rows.pivot_table(["median_us", "error"], "run", KEYS["timings"])
    keys = table["error"].columns.to_frame(index=False)
    medians, errors = (table[name].to_numpy(float) for name in ("median_us", "error"))
    for end in range(first_run + 1, len(table) + 1):
        yield Nights(keys, medians[:end][-NIGHTS:], errors[:end][-NIGHTS:])


def trial(nights: Nights, step: float, seed: int) -> dict[str, bool]:
    random = np.random.default_rng([seed, 1])
    column, night = random.integers(len(nights.keys)), random.integers(6, len(nights.medians) - 5)
    planted = nights.medians.copy()
    planted[night:, column] *= step
    found = trends.timeline_of(Series(nights.keys, planted)).steps
    found = found[(found["column"] == column) & (found["ratio"] > 1)]
    backend = nights.one_backend(random)
    row = nights.keys.index == random.choice(np.flatnonzero(backend))
    return {
        "placed": ((found["at"] - night).abs() <= 1).any(),
        "in range": ((found["last_old"] < night) & (night <= found["first_new"])).any(),
        "false step": len(trends.timeline_of(Series(nights.keys, nights.medians)).steps) > 0,
        **{f"false, {earlier}": nights.slower(earlier).any() for earlier in (0, 5, 30)},
        **{f"backend, {earlier}": nights.finds(earlier, backend, SLOWDOWN) for earlier in (0, 30)},
        "row, 30": nights.finds(30, row, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--recorded", type=Path, default=RECORDED)
    parser.add_argument("--first-run", type=int, default=45)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    trials = {kind: [trial(simulated(kind, seed), 1.1, seed) for seed in seeds] for kind in KINDS}
    histories = enumerate(recorded(options.recorded, options.first_run))
    trials["recorded"] = [trial(nights, SLOWDOWN, seed) for seed, nights in histories]
    shares = {
        f"{kind} ({len(rows)})": 100 * pd.DataFrame(rows).mean() for kind, rows in trials.items() if rows
    }
    print(pd.DataFrame(shares).T.round(1).to_string())


if __name__ == "__main__":
    main()
