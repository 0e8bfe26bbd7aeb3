"""Whether timings of separate runs differ. Their samples were not interleaved, so nothing cancels.

A row's interval allows for its samples, for how far it moves from run to run, for what the reference did
meanwhile, and for the number of rows compared.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from opbench.changes.steps import FALSE_ALARMS
from opbench.errors import UsageError
from opbench.store import robust
from opbench.store.ranking import REFERENCE, TIMED_CASE
from opbench.store.robust import Matrix

THRESHOLD = 0.05
EARLIER_RUNS = 30
ASSUMED_NOISE = 0.03  # of one run's median, at the least, until earlier runs show better

_LEAST_NOISE, _MOST_ASSUMED_NOISE = 0.005, 0.15
_SLOWEST_MACHINE = 2.0  # a larger move of all backends is the code's, unless earlier runs had one
_FEWEST_MOVES = 4  # with fewer, one real change would pass for a row's noise
_FEWEST_REFERENCES = 12
_POOLED_WEIGHT = 6  # the noise of all rows counts as this many moves of a row's own
_MOST_FREEDOM = 15  # timings have heavier tails than a normal distribution, however many there are


@dataclass(frozen=True)
class TimingComparison:
    rows: pd.DataFrame  # those given, with ratio, low, high and verdict
    noise: float  # of the typical row, as a share, from one run to the next
    is_measured: bool  # whether earlier runs gave it
    shifts: dict[str, float]  # op -> the ratio by which the reference and the other backends all moved
    discounts_shifts: bool


def read_threshold(name: str, given: object) -> float:
    """The share that "5%" or 0.05 spells. A bare 5 is refused: it may mean 5% or 500%."""
    text = str(given).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share < (math.inf if text.endswith("%") else 1):
        raise UsageError(f"{name} must be a share above zero, such as 5% or 0.05, not {given!r}")
    return share


def job_groups(keys: pd.DataFrame) -> list[np.ndarray]:
    """The places of rows that one job timed on one clock, and so met the same machine."""
    return list(keys.groupby(["op", "device", "clock"], sort=False).indices.values())


def judge(
    rows: pd.DataFrame, earlier: Matrix, threshold: float, *, same_reference: bool = True
) -> TimingComparison:
    """Compare `before_us` with `after_us`.

    Args:
        rows: a timing's key, those two, and `error`: the standard error of their log ratio, from the samples.
        earlier: the medians of earlier runs, a column for each of `rows`.
        same_reference: False if the reference's software changed: its move is then no sign of the machine.
    """
    move = np.log(rows["after_us"].to_numpy(float) / rows["before_us"].to_numpy(float))
    if not len(rows):
        return TimingComparison(
            rows.assign(ratio=move, low=move, high=move, verdict=""), math.nan, False, {}, False
        )
    moves = np.vstack([_moves(np.log(earlier[-EARLIER_RUNS:])), move])
    is_reference = (rows["backend"] == REFERENCE).to_numpy()
    machine = _shared(moves, is_reference, job_groups(rows))
    plausible = np.fmax.reduce(np.abs(machine[:-1]).ravel(), initial=math.log(_SLOWEST_MACHINE))
    machine = np.clip(machine, -plausible, plausible)
    readings = [move]
    if same_reference:
        cases = list(rows.groupby(TIMED_CASE, sort=False).indices.values())
        by_case = np.clip(_shared(move[None], is_reference, cases)[0], -plausible, plausible)
        readings += [move - machine[-1], move - by_case]
    net = moves - machine if same_reference else moves
    noise, freedom = _noise(net[:-1], move - machine[-1], rows)
    is_measured = bool(np.median(freedom) > _POOLED_WEIGHT)
    deviation = np.fmax(noise, rows["error"].to_numpy(float))
    is_broad = _is_broad(net, noise, rows)
    if is_measured:
        outliers = _spikes(net[:-1]) / noise
    else:
        outliers = _outliers_of_the_reference((net[-1] / deviation)[is_reference & ~is_broad])
    least, most = np.min(readings, axis=0), np.max(readings, axis=0)
    reach = deviation * _critical(np.abs(robust.agreed(least, most)) / deviation, freedom, outliers, is_broad)
    low, high = np.exp(least - reach), np.exp(most + reach)
    ratio, bound = np.exp(move), 1 + threshold
    verdict = np.select(
        [(low > 1) & (ratio >= bound), (high < 1) & (ratio <= 1 / bound), (low > 1 / bound) & (high < bound)],
        ["slower", "faster", "same"],
        "inconclusive",
    )
    shifts = np.exp(pd.Series(machine[-1], rows["op"].to_numpy()).groupby(level=0, sort=False).median())
    judged = rows.assign(ratio=ratio, low=low, high=high, verdict=verdict)
    return TimingComparison(judged, float(np.median(noise)), is_measured, shifts.to_dict(), same_reference)


def _moves(logs: Matrix) -> Matrix:
    """Each value less the one measured before it."""
    return logs[1:] - pd.DataFrame(logs).ffill().to_numpy()[:-1]


def _shared(moves: Matrix, is_reference: np.ndarray, groups: list[np.ndarray]) -> Matrix:
    """How far both the reference and the other backends of each group moved."""
    shared = np.zeros_like(moves)
    for columns in groups:
        sides = (columns[is_reference[columns]], columns[~is_reference[columns]])
        shared[:, columns] = robust.agreed(*(robust.median(moves[:, side].T) for side in sides))[:, None]
    return shared


def _noise(earlier: Matrix, move: Matrix, rows: pd.DataFrame) -> tuple[Matrix, Matrix]:
    """The deviation of each row's move between two runs, and the degrees of freedom behind it."""
    count = np.isfinite(earlier).sum(axis=0)
    count[count < _FEWEST_MOVES] = 0
    own = robust.spread(earlier)
    assumed = max(ASSUMED_NOISE * math.sqrt(2), _spread_of_backends(np.vstack([earlier, move]), rows))
    pooled = np.where(count > 0, np.median(own[count > 0]) if count.any() else 0, assumed)
    blended = np.sqrt((_POOLED_WEIGHT * pooled**2 + count * own**2) / (_POOLED_WEIGHT + count))
    # A row that is noisier than the rest gets no credit from them.
    noise = np.maximum(np.where(count > 0, np.maximum(blended, own), blended), _LEAST_NOISE * math.sqrt(2))
    return noise, np.minimum(_POOLED_WEIGHT + count, _MOST_FREEDOM)


def _spread_of_backends(moves: Matrix, rows: pd.DataFrame) -> float:
    """How much the rows of the middle backend moved. The lower of two: one may really have changed."""
    groups = rows.groupby("backend").indices
    spreads = {name: float(robust.spread(moves[:, columns].ravel())) for name, columns in groups.items()}
    middle = sorted(spreads.values())[(len(spreads) - 1) // 2] if len(spreads) > 1 else 0.0
    # They may all share what has changed.
    return min(middle, 2 * spreads.get(REFERENCE, math.inf), _MOST_ASSUMED_NOISE * math.sqrt(2))


def _spikes(moves: Matrix) -> Matrix:
    """The size of each move that the next one undid, and zero for the others."""
    moves = robust.packed(moves)
    undone = np.abs(robust.agreed(moves[:-1], -moves[1:]))
    return np.where(np.isfinite(moves[1:]), undone, np.nan)


def _outliers_of_the_reference(moves: Matrix) -> Matrix:
    """Outlier sizes without earlier runs: the reference's moves but its largest, doubled as they are few."""
    return 2 * np.sort(np.abs(moves))[:-1] if len(moves) >= _FEWEST_REFERENCES else moves[:0]


def _is_broad(moves: Matrix, noise: Matrix, rows: pd.DataFrame) -> np.ndarray:
    """Rows that moved with most of their backend, further than it ever strayed, and so are no outliers."""
    is_broad = np.zeros(len(rows), dtype=bool)
    for columns in rows.groupby(["op", "backend", "clock"]).indices.values():
        typical = robust.median(moves[:, columns].T)
        usual = np.fmax.reduce(_spikes(typical[:-1, None]).ravel(), initial=3 * np.median(noise[columns]))
        if len(columns) >= _FEWEST_MOVES and abs(typical[-1]) > usual:
            is_broad[columns] = moves[-1, columns] * typical[-1] > 0
    return is_broad


def _critical(sizes: Matrix, freedom: Matrix, outliers: Matrix, is_broad: np.ndarray) -> Matrix:
    """How many deviations a move needs, by Benjamini and Hochberg's rule over all rows.

    A move's chance is Student's. For a lone row it is the share of `outliers` as large, if that is more.
    """
    seen = np.sort(outliers[np.isfinite(outliers)])
    as_large = (len(seen) - np.searchsorted(seen, sizes)) / max(len(seen), 1)
    chances = np.sort(np.maximum(2 * special.stdtr(freedom, -sizes), np.where(is_broad, 0, as_large)))
    levels = FALSE_ALARMS * np.arange(1, len(sizes) + 1) / len(sizes)
    level = levels[chances <= levels].max(initial=levels[0])
    by_outliers = seen[len(seen) - 1 - int(level * len(seen))] if len(seen) else 0.0
    return np.maximum(-special.stdtrit(freedom, level / 2), np.where(is_broad, 0, by_outliers))
