"""Medians and paired ratios with 95% intervals, and the verdict that follows from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MARGIN = 0.02
FEWEST_FOR_RANKS = 6  # under this, even the range of the samples covers the median less than 95% of the time

_BLOCKS = 10
_Z = 1.96
# Student's t, two-sided 95%, by degrees of freedom. Nine numbers are not worth importing SciPy for.
_T = (math.inf, 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        """As a share of the value."""
        return (self.high - self.low) / (2 * self.value)

    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, 1 / self.high, 1 / self.low if self.low else math.inf)


def median(samples: Sequence[float] | NDArray[np.float64]) -> Estimate:
    """The median of positive samples, given in the order in which they were taken."""
    logs = np.log(np.asarray(samples, dtype=float))
    low, high = _by_ranks(logs) if len(logs) >= FEWEST_FOR_RANKS else _by_student(logs)
    return Estimate(*(float(value) for value in np.exp([np.median(logs), low, high])))


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """The median of each sample over the baseline's of the same round. What slowed both cancels."""
    return median(np.asarray(samples) / np.asarray(baseline))


def verdict(time_ratio: Estimate, margin: float = MARGIN) -> str:
    if time_ratio.low >= 1 - margin and time_ratio.high <= 1 + margin:
        return "same"
    if time_ratio.high < 1:
        return "faster"
    return "slower" if time_ratio.low > 1 else "inconclusive"


def _by_ranks(values: NDArray[np.float64]) -> tuple[float, float]:
    """The sign test's interval, widened when neighbouring samples resemble each other.

    Its width in ranks is the uncertainty of the share of samples above the median. Independent samples
    give the binomial figure. Drift and bursts make that share vary more between consecutive blocks,
    which is measured; the larger of the two is taken.
    """
    count = len(values)
    above = np.sign(values - np.median(values)) / 2
    shares = [block.mean() for block in np.array_split(above, min(_BLOCKS, count // 2))]
    between_blocks = _T[len(shares) - 1] * np.std(shares, ddof=1) / math.sqrt(len(shares))
    reach = max(_Z / (2 * math.sqrt(count)), between_blocks)
    outside = max(0, math.floor(count * (0.5 - reach) - 0.5))
    ordered = np.sort(values)
    return ordered[outside], ordered[-1 - outside]


def _by_student(values: NDArray[np.float64]) -> tuple[float, float]:
    if len(values) < 2:
        return -math.inf, math.inf
    reach = _T[len(values) - 1] * values.std(ddof=1) / math.sqrt(len(values))
    return min(values.min(), values.mean() - reach), max(values.max(), values.mean() + reach)
