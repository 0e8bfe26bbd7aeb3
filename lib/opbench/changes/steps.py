"""Lasting changes in noisy series. A matrix has a row for each run and a column of logarithms a series.

Levels are fitted by dynamic programming, with a penalty for each step and a cap on what one run can cost,
so that an outlier cannot pay for a step. Steps are then dropped, weakest first, until the rest are both
large enough and significant among all the series and places that were searched.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

from opbench.store import robust
from opbench.store.robust import Matrix

FALSE_ALARMS = 0.05  # the chance of any, in all the series together
FEWEST_RUNS = 3  # on each side of a step

_CAP = 4.5  # the cost of a value three deviations from its level, or more
_PENALTY = 10.0  # more than two outliers cost, and less than three
_NEARLY_AS_GOOD = 3.0  # a place that costs this much more is 20 times less likely
_SERIES_AT_ONCE = 512
_END_RUNS = 7


@dataclass(frozen=True)
class Step:
    """A lasting change of level in one series. All fields but `column` are rows of the matrix."""

    column: int
    start: int  # the old level's first run
    at: int  # the new level's first run, at the best guess
    end: int  # one past the new level's last run
    last_old: int  # the last run that is surely at the old level
    first_new: int  # the first that is surely at the new one

    def levels(self, values: Matrix) -> tuple[float, float]:
        """The medians of one series before and after."""
        before, after = values[self.start : self.at], values[self.at : self.end]
        return float(robust.median(before)), float(robust.median(after))


def find(logs: Matrix, smallest: float) -> list[Step]:
    """Steps of at least `smallest`, a difference of logarithms. By column, and oldest first."""
    if len(logs) < 2 * FEWEST_RUNS:
        return []
    values = robust.packed(logs)
    noise = np.maximum(robust.spread(np.diff(values, axis=0)) / math.sqrt(2), smallest / 10)
    smooth = _median_of_three(values)
    reach = np.fmax.reduce(smooth) - np.fmin.reduce(smooth)
    searched = np.flatnonzero(reach >= smallest)
    searched = searched[np.argsort((reach / noise)[searched])]  # neighbours then need as many levels
    found = []
    for first in range(0, len(searched), _SERIES_AT_ONCE):
        columns = searched[first : first + _SERIES_AT_ONCE]
        jumps = _fit(values[:, columns] / noise[columns], _levels(smooth[:, columns] / noise[columns]))
        for index in np.flatnonzero(jumps.any(axis=0)):
            column = int(columns[index])
            rows = np.flatnonzero(np.isfinite(logs[:, column]))
            series = logs[rows, column]
            edges = [0, *np.flatnonzero(jumps[:, index]).tolist(), len(rows)]
            edges = _pruned(series, edges, smallest, logs.shape[1])
            for span in zip(edges, edges[1:], edges[2:], strict=False):
                found.append(_placed(column, rows, series / noise[column], *span))
    return sorted(found, key=lambda step: (step.column, step.at))


def ends_apart(logs: Matrix, smallest: float) -> tuple[Matrix, Matrix]:
    """Each series' level in its first runs and in its last; NaN unless they differ. It sees a slow climb."""
    values, count = robust.packed(logs), np.isfinite(logs).sum(axis=0)
    width = np.minimum(count // 2, _END_RUNS)
    early, late = (
        robust.median(np.where(np.arange(len(end))[:, None] < width, end, np.nan))
        for end in (values[:_END_RUNS], robust.last(logs, _END_RUNS))
    )
    size = np.abs(late - early)
    variance = robust.mean(np.minimum(np.abs(np.diff(values, axis=0)), size) ** 2) / 2
    error = np.sqrt(variance * math.pi / np.maximum(width, 1))  # of a difference of two medians
    needed = -special.stdtrit(np.maximum(count // 2, 1), FALSE_ALARMS / 2 / max(logs.shape[1], 1))
    apart = (width >= FEWEST_RUNS) & (size >= smallest) & (size > needed * error)
    return np.where(apart, early, np.nan), np.where(apart, late, np.nan)


def _median_of_three(values: Matrix) -> Matrix:
    a, b, c = values[:-2], values[1:-1], values[2:]
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _levels(smooth: Matrix) -> Matrix:
    """The levels worth trying for each series, half a deviation apart. Spare places are infinite."""
    levels = np.sort(np.round(smooth * 2) / 2, axis=0)
    levels[1:][levels[1:] == levels[:-1]] = np.nan
    levels = np.sort(levels, axis=0)[: np.isfinite(levels).sum(axis=0).max()]
    return np.where(np.isnan(levels), np.inf, levels)


def _cost(distance: Matrix) -> Matrix:
    return np.minimum(distance * distance / 2, _CAP)


def _fit(values: Matrix, levels: Matrix) -> np.ndarray:
    """True at each run where the cheapest path through the levels jumps."""
    total = np.zeros_like(levels)
    jumped = np.empty((len(values), *levels.shape), dtype=bool)
    cheapest = np.empty(values.shape, dtype=int)
    for row, value in enumerate(values):
        by_jump = total.min(axis=0) + _PENALTY
        jumped[row] = total > by_jump
        total = np.minimum(total, by_jump) + np.where(np.isnan(value), 0, _cost(value - levels))
        cheapest[row] = total.argmin(axis=0)
    jumps, level, columns = np.zeros(values.shape, dtype=bool), cheapest[-1], np.arange(values.shape[1])
    for row in range(len(values) - 1, 0, -1):
        jumps[row] = jumped[row, level, columns]
        level = np.where(jumps[row], cheapest[row - 1], level)
    return jumps


def _pruned(series: Matrix, edges: list[int], smallest: float, searched: int) -> list[int]:
    while len(edges) > 2:
        lengths = np.diff(edges)
        levels = np.array([robust.median(series[start:end]) for start, end in pairwise(edges)])
        sizes = np.abs(np.diff(levels))
        deviations, worth = _noise(series - np.repeat(levels, lengths), sizes)
        errors = deviations * np.sqrt((1 / lengths[:-1] + 1 / lengths[1:]) / worth)
        chance = FALSE_ALARMS / 2 / (searched * len(series))
        needed = -special.stdtrit(np.maximum((len(series) - 2 * len(levels) + 1) * worth, 1), chance)
        strengths = sizes / np.maximum(needed * errors, smallest)
        strengths[np.minimum(lengths[:-1], lengths[1:]) < FEWEST_RUNS] = 0
        if strengths.min() >= 1:
            spans = zip(edges, edges[1:], edges[2:], strict=False)
            strengths = chance / np.maximum([_chance_of_a_streak(series, *span) for span in spans], 1e-300)
        if strengths.min() >= 1:
            break
        del edges[1 + int(strengths.argmin())]
    return edges


def _chance_of_a_streak(series: Matrix, start: int, at: int, end: int) -> float:
    """The chance that the shorter side is only noise, given how often the longer strays to its level."""
    short, long = sorted((series[start:at], series[at:end]), key=len)
    level, other = robust.median(short), robust.median(long)
    is_near, strays = (np.abs(side - level) < np.abs(level - other) / 3 for side in (short, long))
    return float(special.bdtrc(is_near.sum() - 1, len(short), strays.mean()))


def _noise(residuals: Matrix, sizes: Matrix) -> tuple[Matrix, Matrix]:
    """The deviation that each step has to beat, and how many independent runs one run is worth.

    Outliers count up to the step's own size, so that they neither hide it nor are ignored.
    Noise that carries over from run to run averages out more slowly, and is itself less well known.
    """
    clipped = np.clip(residuals[:, None], -sizes, sizes)
    variance = np.maximum((clipped**2).mean(axis=0), 1e-12)
    carried = np.clip((clipped[1:] * clipped[:-1]).mean(axis=0) / variance, 0, 0.8)
    return np.sqrt(variance), (1 - carried) / (1 + carried)


def _placed(column: int, rows: np.ndarray, series: Matrix, start: int, at: int, end: int) -> Step:
    old, new = robust.median(series[start:at]), robust.median(series[at:end])
    span = series[start : end - 1]
    costs = np.cumsum(_cost(span - old) - _cost(span - new))  # of each place from start + 1 on
    likely = start + 1 + np.flatnonzero(costs <= costs.min() + _NEARLY_AS_GOOD)
    at = start + 1 + int(costs.argmin())
    places = (rows[start], rows[at], rows[end - 1] + 1, rows[likely[0] - 1], rows[likely[-1]])
    return Step(column, *map(int, places))
