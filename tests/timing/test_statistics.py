import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opbench.timing import statistics
from opbench.timing.statistics import Estimate

times = st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=200)


def correlated(rng, count, memory):
    values = np.empty(count)
    values[0] = rng.normal()
    for index in range(1, count):
        values[index] = memory * values[index - 1] + math.sqrt(1 - memory**2) * rng.normal()
    return values


def coverage(draw, trials=400):
    rng = np.random.default_rng(0)
    estimates = [statistics.median(np.exp(0.1 * draw(rng))) for _ in range(trials)]
    return np.mean([estimate.low <= 1 <= estimate.high for estimate in estimates])


@pytest.mark.parametrize("count", [3, 5, 6, 9, 17, 40, 400])
def test_the_interval_covers_the_median_of_independent_samples(count):
    assert coverage(lambda rng: rng.normal(size=count)) >= 0.93


def test_the_interval_covers_the_median_of_skewed_samples():
    assert coverage(lambda rng: rng.exponential(size=50) - math.log(2)) >= 0.93


@pytest.mark.parametrize("memory", [0.5, 0.9])
def test_the_interval_covers_the_median_of_correlated_samples(memory):
    assert coverage(lambda rng: correlated(rng, 300, memory)) >= 0.92


def test_the_interval_is_not_needlessly_wide():
    rng = np.random.default_rng(0)
    widths = [statistics.median(np.exp(0.1 * rng.normal(size=400))).half_width for _ in range(100)]
    ideal = 1.96 * 1.2533 * 0.1 / math.sqrt(400)
    assert np.mean(widths) < 1.35 * ideal


def test_a_drifting_series_gets_an_interval_that_spans_most_of_the_drift():
    estimate = statistics.median(np.linspace(1, 2, 1000))
    assert estimate.low < 1.2 and estimate.high > 1.8


def test_pairing_cancels_what_slows_both():
    rng = np.random.default_rng(0)
    load = np.repeat(rng.uniform(1, 5, 20), 10)
    baseline, slower = (factor * load * rng.lognormal(0, 0.01, 200) for factor in (1, 1.05))
    ratio = statistics.ratio(slower, baseline)
    assert 1.04 < ratio.low < 1.05 < ratio.high < 1.06


def test_one_sample_proves_nothing():
    assert statistics.verdict(statistics.ratio([5.0], [1.0])) == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.99, 1.01, "same"),
        (1.005, 1.015, "same"),
        (0.98, 0.99, "same"),
        (1.01, 1.03, "slower"),
        (0.5, 0.999, "faster"),
        (0.99, 1.03, "inconclusive"),
        (1.0, 1.5, "inconclusive"),
    ],
)
def test_verdicts(low, high, expected):
    assert statistics.verdict(Estimate((low + high) / 2, low, high)) == expected


def test_the_margin_can_be_chosen():
    assert statistics.verdict(Estimate(1.05, 1.04, 1.06), margin=0.1) == "same"


@given(times, st.floats(1e-3, 1e3))
def test_the_estimate_lies_in_its_interval_and_has_no_unit(samples, scale):
    estimate = statistics.median(samples)
    assert estimate.low <= estimate.value <= estimate.high
    assert statistics.median([scale * s for s in samples]).value == pytest.approx(scale * estimate.value)


@given(st.integers(2, 100), st.integers(0, 1000))
def test_swapping_the_two_inverts_the_ratio(count, seed):
    a, b = np.random.default_rng(seed).lognormal(size=(2, count))
    assert statistics.ratio(a, b) == pytest.approx(statistics.ratio(b, a).inverse())
