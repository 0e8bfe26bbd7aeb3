"""`diff`'s verdicts, and steps, on recorded and simulated timings of unchanged code."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from opbench.changes import trends, unpaired
from opbench.store.series import Series
from opbench.workbench import simulation

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/history_accuracy.py"))
simulated = SCRIPT["simulated"]
_, TIMINGS = simulation.small_frames()


def test_outliers_and_two_speeds_raise_under_5_percent_of_false_alarms():
    kinds = [("outliers", 0), ("two speeds", 30), ("tails, outliers, slow nights, gaps", 0)]
    alarms = [simulated(kind, seed).slower(earlier).any() for kind, earlier in kinds for seed in range(25)]
    assert np.mean(alarms) < 0.05


def test_in_recorded_timings_a_slower_backend_is_found_and_nothing_else():
    random, found, alarms = np.random.default_rng(0), [], []
    for index, nights in enumerate(SCRIPT["recorded"](SCRIPT["RECORDED"], 55)):
        backend = nights.one_backend(random)
        slower = nights.slower(30 * (index % 2), np.where(backend, 1.3, 1))
        found.append(slower[backend].any())
        alarms.append(slower[~backend].any())
    assert np.mean(found) >= 0.9
    assert np.mean(alarms) < 0.05


def test_a_real_change_in_an_earlier_run_hides_no_later_one():
    nights = simulated("normal, 2%", 0)
    nights.medians[-20:, 100] *= 10  # it lasted
    nights.medians[-10, 101] *= 10  # it was reverted the next day
    nights.medians[-15, nights.keys["backend"] == "cpp"] *= 2  # and so was this, of a whole backend
    row = nights.keys.index == 102
    assert list(nights.slower(30, np.where(row, 1.5, 1))) == list(row)


def test_without_earlier_runs_a_large_change_of_the_reference_hides_no_other():
    nights = simulated("normal, 2%", 0)
    factors = np.ones(len(nights.keys))
    factors[[0, 102]] = 0.1, 5
    assert list(nights.slower(0, factors)) == list(factors > 1)


def test_without_earlier_runs_half_of_a_backend_is_not_taken_for_noise():
    rows = TIMINGS[TIMINGS["backend"].isin(["pytorch", "cpp"])].groupby("backend").head(4)
    slowed = rows.index.isin(rows.index[rows["backend"] == "cpp"][:2])
    rows = rows.assign(before_us=1.0, after_us=np.where(slowed, 3.0, 1.0), error=0.005)
    verdicts = unpaired.judge(rows, np.ones((1, len(rows))), 0.05).rows["verdict"]
    assert list(verdicts == "slower") == list(slowed)


def test_part_of_a_backend_is_found_among_outliers_if_it_is_one_direction():
    nights = simulated("outliers", 0)
    keys = nights.keys.assign(direction=np.where(nights.keys.index % 48 < 12, "forward+backward", "forward"))
    slowed = ((keys["backend"] == "cpp") & (keys["direction"] != "forward")).to_numpy()
    slower = SCRIPT["Nights"](keys, nights.medians, nights.errors).slower(30, np.where(slowed, 1.2, 1))
    assert slower[slowed].mean() > 0.5
    assert not slower[~slowed].any()


@pytest.mark.parametrize("backends", [["cpp"], ["pytorch"], ["pytorch", "cpp"]])
@pytest.mark.parametrize("cases", [1, 2, 6])
@pytest.mark.parametrize("earlier", [1, 12])
def test_a_small_suite_shows_a_large_slowdown(backends, cases, earlier):
    rows = TIMINGS[TIMINGS["backend"].isin(backends)].groupby("backend").head(cases)
    times = np.exp(np.random.default_rng(0).normal(0, 0.02, (earlier + 1, len(rows))))
    slowed = (rows["backend"] == backends[-1]).to_numpy()
    rows = rows.assign(before_us=times[-2], after_us=times[-1] * np.where(slowed, 1.6, 1), error=0.005)
    verdicts = unpaired.judge(rows, times[:-1], 0.05).rows["verdict"]
    assert list(verdicts == "slower") == list(slowed)


@pytest.mark.slow
def test_noise_that_carries_over_from_night_to_night_is_seldom_taken_for_a_step():
    histories = (simulated("wander", seed) for seed in range(1000, 1200))
    steps = [len(trends.timeline_of(Series(each.keys, each.medians)).steps) for each in histories]
    assert np.count_nonzero(steps) / len(steps) < 0.05
