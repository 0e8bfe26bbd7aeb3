"""An exact test, for any distribution, of whether one sample lies above another."""

import functools
import math

import torch
from torch import Tensor


def lies_above(ours: Tensor, theirs: Tensor, slack: Tensor | float, chance: float) -> Tensor:
    """For each column, whether `ours` lies above `theirs` by more than `slack`, in some part of its range.

    If all rows are independent draws from one distribution, a column is named with at most this `chance`.
    """
    most = _most_above(len(ours), len(theirs), chance)
    ours, theirs = (sample.sort(0, descending=True).values for sample in (ours, theirs))
    telling = most >= 0
    return (ours[telling] - slack > theirs[most[telling]]).any(0)


@functools.lru_cache(64)
def _most_above(n: int, m: int, chance: float) -> Tensor:
    """For our k-th largest of n, the most of their m that may lie above it for that to be rare. -1: none.

    All orders of the n + m values are equally likely, so that count is negative hypergeometric.
    """
    k, count = torch.arange(1, n + 1, dtype=torch.float64)[:, None], torch.arange(m, dtype=torch.float64)
    orders = _log_choose(k - 1 + count, count) + _log_choose(n - k + m - count, m - count)
    every_order = math.lgamma(n + m + 1) - math.lgamma(n + 1) - math.lgamma(m + 1)
    return ((orders - every_order).logcumsumexp(1) <= math.log(chance / n)).sum(1) - 1


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
