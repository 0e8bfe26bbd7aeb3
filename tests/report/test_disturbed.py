"""A timing that a busy CPU disturbed is shown as such, and decides nothing."""

import numpy as np
import pytest
from pages import Elements

import opbench
from opbench.changes.runs import diff_runs
from opbench.report import dispatch, findings, page, recent_changes
from opbench.store import ranking
from opbench.store.history import load_history
from opbench.timing import Timings
from opbench.workbench import simulation

CHECKS, TIMINGS = simulation.small_frames()


def night(results, number, backend="", factor=1.0, **marks):
    """The times of `backend` are `factor` times their usual, and its rows have these `marks`."""
    own = (TIMINGS["backend"] == backend).to_numpy()
    timings = simulation.with_medians(TIMINGS, TIMINGS["median_us"] * np.where(own, factor, 1))
    speedup = np.repeat(timings["median_us"].to_numpy()[::3], 3) / timings["median_us"]
    timings = timings.assign(speedup=speedup, speedup_low=speedup, speedup_high=speedup, verdict="faster")
    for name, value in marks.items():
        timings.loc[own, name] = value
    return opbench.load_run(simulation.write_night(results, number, CHECKS, timings))


def test_it_never_wins_and_is_no_miss_of_dispatch(tmp_path):
    run = night(tmp_path, 0, "cpp", 0.5, disturbed=True)
    for rows in (ranking.ranked(run.checks, run.timings), ranking.compared(run.checks, run.timings)):
        assert set(findings.fastest(rows)["backend"]) == {"torch_compile"}
    assert dispatch.choices(night(tmp_path, 1, "cpp", 100)).misses
    assert dispatch.choices(night(tmp_path, 2, "cpp", 100, disturbed=True)) == dispatch.Choices([], 0, 6)


@pytest.mark.parametrize(("backend", "spoilt"), [("cpp", {"cpp"}), ("pytorch", set(TIMINGS["backend"]))])
def test_no_table_gives_its_speedup_or_one_over_it(tmp_path, backend, spoilt):
    run = night(tmp_path, 0, backend, 100, disturbed=True)
    overview = findings.overview(run.checks, run.timings)
    listed = findings.timings_for_reading(ranking.compared(run.checks, run.timings))
    for table in (overview, listed):
        assert set(table[table["speed-up"] == "disturbed"]["backend"]) == spoilt
        assert set(table[table["backend"].isin(spoilt)]["over pytorch"]) == {""}
    assert set(listed[listed["status"] == "disturbed"]["backend"]) == {backend}
    lines = [line for line in repr(Timings(run.timings)).splitlines() if "disturbed" in line]
    assert len(lines) == 6 * len(spoilt)
    assert not any(word in line for line in lines for word in ("faster", "slower", "x "))
    assert "A busy CPU disturbed 6 timings" in Elements(page.render(run, [], recent_changes.of_run(run))).text


@pytest.mark.parametrize("marks", [{"disturbed": True}, {"flags": "fewer_threads", "threads": 1}])
def test_a_busy_night_is_no_regression_and_costs_the_history_nothing(tmp_path, marks):
    base = [night(tmp_path, number) for number in range(3)][-1]
    head = night(tmp_path, 3, "cpp", 100, **marks)
    diff, history = diff_runs(base, head), load_history(tmp_path)
    assert (diff.ok, diff.not_compared) == (True, {"timed on a busy CPU": 6})
    assert recent_changes.of_run(head).slowdowns == []
    assert list(history.times.lengths) == [
        3 if name == "cpp" else 4 for name in history.times.keys["backend"]
    ]
    assert (history.on_busy_cpu, history.set_aside) == (6, 0)


def test_a_timing_on_fewer_threads_is_ranked(tmp_path):
    run = night(tmp_path, 0, "cpp", flags="fewer_threads", threads=1)
    assert set(ranking.winners(ranking.ranked(run.checks, run.timings))["backend"]) == {"cpp"}
