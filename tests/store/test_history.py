"""Simulated nights, written as real run folders."""

import json
import shutil

import numpy as np
import pytest

import opbench
from opbench.changes import trends
from opbench.changes.runs import diff_runs
from opbench.report.history import HistoryReport
from opbench.store.history import SkippedRunWarning, load_history
from opbench.store.series import Series
from opbench.workbench import simulation

CHECKS, TIMINGS = simulation.small_frames()
IS_CPP = (TIMINGS["backend"] == "cpp").to_numpy()


def night(results, number, factors=1.0, checks=CHECKS, noise=0.02, **meta):
    luck = np.exp(np.random.default_rng(number).normal(0, noise, len(TIMINGS)))
    timings = simulation.with_medians(TIMINGS, TIMINGS["median_us"] * luck * factors)
    return opbench.load_run(simulation.write_night(results, number, checks, timings, **meta))


def nights(random):
    """Sixty, with 2% noise, outliers and slow nights."""
    logs = random.normal(0, 0.02, (60, len(TIMINGS))) + 0.3 * (random.random((60, len(TIMINGS))) < 0.02)
    return TIMINGS["median_us"].to_numpy() * np.exp(logs + 0.2 * (random.random((60, 1)) < 0.05))


@pytest.mark.parametrize("seed", range(20))
def test_a_step_in_60_noisy_nights_is_placed_within_one_night(seed):
    random = np.random.default_rng(seed)
    values, column, at = nights(random), random.choice(np.flatnonzero(IS_CPP)), random.integers(6, 55)
    assert trends.timeline_of(Series(TIMINGS, values)).steps.empty
    values[at:, column] *= 1.15
    (step,) = trends.timeline_of(Series(TIMINGS, values)).steps.to_dict("records")
    assert step["column"] == column
    assert abs(step["at"] - at) <= 1


def test_steps_name_their_commits_and_what_else_changed_and_errors_drift(tmp_path):
    simulation.write_example_history(tmp_path)
    past = HistoryReport(load_history(tmp_path))
    events = past.events().set_index("backend")
    assert list(events.index) == ["cpp", "torch_compile"]
    assert events.loc["cpp", "commits"] == f"{simulation.commit_of(47)[:10]}..{simulation.commit_of(48)[:10]}"
    assert events.loc["torch_compile", "also changed"] == "torch 2.12.0 → 2.13.0"
    assert set(past.drift()["backend"]) == {"cpp"}
    assert all("bfloat16" in case for case in past.drift()["case"])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: (run / "run.json").write_text("{"), "damaged"),
        (lambda run: (run / "run.json").unlink(), "no run.json"),
        (lambda run: (run / "run.json").write_text(json.dumps({"format_version": 99})), "upgrade opbench"),
        (lambda run: (run / "timings.parquet").write_bytes(b"PAR1"), "damaged"),
        (lambda run: shutil.copy(run / "timings.parquet", run / "checks.parquet"), "damaged"),
    ],
)
def test_a_run_that_cannot_be_read_is_skipped_with_a_warning(tmp_path, damage, words):
    runs = [night(tmp_path, number).path for number in range(3)]
    damage(runs[1])
    with pytest.warns(SkippedRunWarning, match=f"{runs[1].name}.*{words}"):
        assert [run.path for run in load_history(tmp_path).runs] == [runs[0], runs[2]]


def test_other_machines_pull_requests_and_wrong_backends_stay_out(tmp_path):
    night(tmp_path, 0, hardware={"cpu": "Another", "cores": 2, "memory_gib": 8, "gpus": []})
    night(tmp_path, 1, kind="pr")
    night(tmp_path, 2, checks=CHECKS.assign(status=np.where(CHECKS["backend"] == "cpp", "wrong", "ok")))
    night(tmp_path, 3)
    history = load_history(tmp_path)
    assert (len(history.runs), len(history.elsewhere)) == (2, 1)
    assert set(history.times.keys["backend"][np.isnan(history.times.values[0])]) == {"cpp"}


@pytest.mark.parametrize(("noise", "slower"), [(0.01, {"cpp"}), (0.25, set())])
def test_a_diff_allows_for_the_noise_between_earlier_runs(tmp_path, noise, slower):
    base = [night(tmp_path, number, noise=noise) for number in range(12)][-1]
    diff = diff_runs(base, night(tmp_path, 12, np.where(IS_CPP, 1.15, 1), noise=noise))
    assert diff.timings.is_measured
    assert (set(diff.regressions["backend"]), diff.ok) == (slower, not slower)


def test_a_slow_machine_is_no_regression_unless_torch_has_changed(tmp_path):
    base = night(tmp_path, 0)
    assert diff_runs(base, night(tmp_path, 1, 1.5)).ok
    assert not diff_runs(base, night(tmp_path, 2, 1.5, versions={"torch": "2.13.0"})).ok


@pytest.mark.parametrize(
    ("earlier", "factors"), [(1, np.where(TIMINGS["backend"] == "pytorch", 1, 2)), (1, 10), (20, 10)]
)
def test_a_large_move_of_many_backends_is_not_taken_for_noise(tmp_path, earlier, factors):
    base = [night(tmp_path, number) for number in range(earlier)][-1]
    diff = diff_runs(base, night(tmp_path, earlier, factors))
    assert {"cpp", "torch_compile"} <= set(diff.regressions["backend"])


def test_an_op_that_is_gone_has_vanished(tmp_path):
    base = opbench.load_run(
        simulation.write_night(tmp_path, 0, *simulation.small_frames(("rmsnorm", "gone")))
    )
    diff = diff_runs(base, night(tmp_path, 1))
    assert ({(change.kind, change.op) for change in diff.changes}, diff.ok) == ({("vanished", "gone")}, False)
