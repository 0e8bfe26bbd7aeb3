"""Column-wise statistics of matrices with a row for each run, NaN where nothing was measured."""

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

MEDIAN_OF_SIZES = 0.6745  # of a standard normal variable


def median(values: Matrix) -> Matrix:
    """Each column's median, or NaN. Several times as fast as `nanmedian`, and it does not warn."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    ordered, count = np.sort(values, axis=0), np.isfinite(values).sum(axis=0)
    middles = np.stack([np.maximum(count - 1, 0) // 2, count // 2])
    return np.take_along_axis(ordered, middles, axis=0).mean(axis=0)


def mean(values: Matrix) -> Matrix:
    """Each column's mean, or zero for an empty one."""
    return np.nansum(values, axis=0) / np.maximum(np.isfinite(values).sum(axis=0), 1)


def spread(moves: Matrix) -> Matrix:
    """The standard deviation about zero, leaving out what is far beyond the median size."""
    sizes = np.abs(moves)
    return np.sqrt(mean(np.where(sizes <= 3 * median(sizes) / MEDIAN_OF_SIZES, sizes**2, np.nan)))


def packed(values: Matrix) -> Matrix:
    """Each column with its gaps moved to the end."""
    return np.take_along_axis(values, np.argsort(np.isnan(values), axis=0, kind="stable"), axis=0)


def last(values: Matrix, count: int) -> Matrix:
    """Each column's newest `count` values, newest first."""
    return packed(values[::-1])[:count]


def agreed(one: Matrix, other: Matrix) -> Matrix:
    """How far both moved: the smaller move, or zero unless both went the same way."""
    return np.where(one * other > 0, np.where(np.abs(one) < np.abs(other), one, other), 0.0)
