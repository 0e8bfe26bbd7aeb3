"""Whether timings of separate runs differ. Their samples were not interleaved, so nothing cancels.

A move is the logarithm of a row's ratio between two runs. What the other backends of its case shared is put
down to the machine. The rest counts if most rows of the backend moved too, or if it is larger than both the
row's noise and the outliers that unchanged code has shown.
"""

import math
import statistics
from collections.abc import Callable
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

# benchmarks/history_accuracy.py shows what a change to these does, on recorded timings.
_ASSUMED_NOISE = 0.04  # of a move, at the least, until earlier runs show better
SLOWEST_MACHINE = 2.0  # what a time moved beyond this factor is the code's
_FEWEST = 4  # rows or runs, for a median that one outlier or real change cannot sway
_UNUSUAL = 2.5  # deviations
_TAIL = 5  # a move twice as large is 2 ** _TAIL times as rare: Student's degrees of freedom

_JOB = ["op", "device", "clock"]
_BACKEND = [*_JOB, "backend"]


@dataclass(frozen=True)
class TimingComparison:
    rows: pd.DataFrame  # those given, with ratio, low, high, verdict, and is_doubtful: perhaps slower
    noise: float  # of the typical row, as a share, from one run to the next
    seen_in_most: float  # the ratio that counts if most rows of a backend have it
    seen_in_one: float  # and if one typical row has it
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
    return list(keys.groupby(_JOB, sort=False).indices.values())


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
        judged = rows.assign(ratio=move, low=move, high=move, verdict="", is_doubtful=False)
        return TimingComparison(judged, math.nan, math.nan, math.nan, False, {}, False)
    moves = np.vstack([_moves(np.log(earlier[-EARLIER_RUNS:])), move])
    shared = _shared(moves, rows)
    unshared = moves - _by_machine(shared)
    past, net = unshared[:-1], unshared[-1]
    is_measured = np.isfinite(past).sum(axis=0) >= _FEWEST
    noise = np.maximum(_noise(past, is_measured, net, rows), threshold / 10)
    deviation = np.fmax(noise, rows["error"].to_numpy(float))

    own = net if same_reference else move
    is_broad = _is_broad(own / deviation, rows)
    is_unchanged = (rows["backend"] == REFERENCE).to_numpy() & ~is_broad
    is_unchanged &= is_unchanged.sum() >= _FEWEST
    undone = _undone(unshared)[:-1] * ~_is_broad(past / deviation, rows)  # a broad one was reverted
    unchanged = np.vstack([undone, np.where(is_unchanged, _by_machine(net), np.nan)])
    outlier = _largest_outlier(unchanged, noise)
    by_noise = deviation * -special.stdtrit(_TAIL, FALSE_ALARMS / 2 / len(rows))
    for_most, for_one = _UNUSUAL * deviation, np.maximum(by_noise, outlier)
    reach = np.where(is_broad, for_most, for_one)

    low, high = np.exp(np.minimum(move, own) - reach), np.exp(np.maximum(move, own) + reach)
    ratio, bound = np.exp(move), 1 + threshold
    verdict = np.select(
        [(low > 1) & (ratio >= bound), (high < 1) & (ratio <= 1 / bound), (low > 1 / bound) & (high < bound)],
        ["slower", "faster", "same"],
        "inconclusive",
    )
    is_doubtful = (verdict != "slower") & (ratio >= bound) & (own > by_noise / 2)
    shifts = np.exp(pd.Series(shared[-1], rows["op"].to_numpy()).groupby(level=0, sort=False).median())
    return TimingComparison(
        rows.assign(ratio=ratio, low=low, high=high, verdict=verdict, is_doubtful=is_doubtful),
        float(np.median(noise)),
        max(math.exp(np.median(for_most)), bound),
        max(math.exp(np.median(for_one)), bound),
        bool(is_measured.mean() >= 0.5),
        shifts.to_dict(),
        same_reference,
    )


def _moves(logs: Matrix) -> Matrix:
    """Each value less the one measured before it."""
    return logs[1:] - pd.DataFrame(logs).ffill().to_numpy()[:-1]


def _by(values: Matrix, rows: pd.DataFrame, keys: list[str], statistic: str | Callable = "median") -> Matrix:
    """For each column of `values`, a statistic of all the columns whose rows have the same `keys`."""
    groups = rows.groupby(keys, sort=False).ngroup().to_numpy()
    return pd.DataFrame(values.T).groupby(groups).transform(statistic).to_numpy().T.reshape(values.shape)


def _shared(moves: Matrix, rows: pd.DataFrame) -> Matrix:
    """The part of each move that the other side shared: the reference, or for it the other backends.

    They were timed in turns on the same case. Where that side has no time, the rest of its job stands in.
    """
    is_reference = (rows["backend"] == REFERENCE).to_numpy()
    sides = np.vstack([np.where(is_reference, np.nan, moves), np.where(is_reference, moves, np.nan)])
    of_case, of_job = _by(sides, rows, TIMED_CASE), _by(sides, rows, _JOB)
    other = np.where(is_reference, *np.split(np.where(np.isnan(of_case), of_job, of_case), 2))
    return robust.agreed(moves, other)


def _by_machine(moves: Matrix) -> Matrix:
    """As much of each move as the machine could have caused."""
    return np.clip(moves, -math.log(SLOWEST_MACHINE), math.log(SLOWEST_MACHINE))


def _noise(past: Matrix, is_measured: np.ndarray, net: Matrix, rows: pd.DataFrame) -> Matrix:
    """The deviation of each row's move: its own in earlier runs, drawn towards the typical row's.

    Without those it is how much the rows of one backend now differ from each other.
    """
    middle = _by(net, rows, _BACKEND, statistics.median_low)  # one of its moves, even if half have changed
    assumed = max(_ASSUMED_NOISE, float(robust.spread(net - middle)))
    own, count = robust.spread(past), np.isfinite(past).sum(axis=0)
    typical = robust.median(own[is_measured])
    return np.where(
        is_measured, np.sqrt((_FEWEST * typical**2 + count * own**2) / (_FEWEST + count)), assumed
    )


def _is_broad(sizes: Matrix, rows: pd.DataFrame) -> np.ndarray:
    """Rows that moved with most of their backend, or most of it in their dtype, direction or variant."""
    is_broad = np.zeros(sizes.shape, dtype=bool)
    for part in ([], ["dtype"], ["direction"], ["variant"]):
        middle, count = (_by(sizes, rows, [*_BACKEND, *part], each) for each in ("median", "count"))
        is_broad |= (count >= _FEWEST) & (middle * np.sign(sizes) > _UNUSUAL)
    return is_broad


def _undone(moves: Matrix) -> Matrix:
    """The moves, with zero for those that lasted: the moves on either side took back less than half."""
    padded = np.nan_to_num(np.pad(moves, ((1, 1), (0, 0))))
    return moves * (-np.sign(moves) * (padded[:-2] + padded[2:]) > np.abs(moves) / 2)


def _largest_outlier(moves: Matrix, noise: Matrix) -> float:
    """The size that an outlier exceeds in FALSE_ALARMS of all runs, judging by these moves of unchanged code.

    It is extrapolated from the size seen once in ten runs, since the very largest may have been real.
    """
    sizes = np.sort(np.abs(moves)[np.abs(moves) > _UNUSUAL * noise])
    runs = np.isfinite(moves).sum() / moves.shape[1]
    rank = 1 + int(runs * 2 * FALSE_ALARMS)
    return sizes[-rank] * (rank / runs / FALSE_ALARMS) ** (1 / _TAIL) if len(sizes) >= rank else 0.0
