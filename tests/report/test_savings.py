"""Made-up timings of a model's calls, weighted by their counts."""

import pytest
from pages import HOSTILE, Elements, from_markdown

import opbench
from opbench.report import figures, page, recent_changes, savings, summary
from opbench.store import environment
from opbench.workbench import simulation

COUNTS = {1: 100, 64: 2}  # by rows
TIMES = {"pytorch": {1: 10, 64: 1000}, "small": {1: 2, 64: 1100}, HOSTILE: {1: 20, 64: 100}}


@pytest.fixture
def make_run(tmp_path):
    def make(times=TIMES, wrong=(), width=0.01, suspect=(), disturbed=(), **params):
        checks, timings, medians = [], [], []
        for backend, by_rows in times.items():
            case = {"op": "op", "backend": backend, "dtype": "float32", "device": "cpu", "variant": "default"}
            checks.append(case | {"shape": "rows=1", "probe": "base"})
            for rows, time in by_rows.items():
                speedup, spread = TIMES["pytorch"][rows] / time, 1 + width * (backend != "pytorch")
                ratios = {
                    "speedup": speedup,
                    "speedup_low": speedup / spread,
                    "speedup_high": speedup * spread,
                }
                timings.append(
                    case | ratios | {"shape": f"rows={rows}", "direction": "forward", "clock": "wall"}
                )
                medians.append(time)
        checks, timings = simulation.checks_frame(checks), simulation.timings_frame(timings, medians)
        checks.loc[checks["backend"].isin(wrong), "status"] = "wrong"
        timings = timings.assign(dispatched="small", suspect=timings["backend"].isin(suspect))
        timings["disturbed"] = timings["backend"].isin(disturbed)
        call = {"dtype": "float32", "variant": {}, "direction": "forward", "arguments": {}}
        calls = [call | {"count": count, "shape": {"rows": rows}} for rows, count in COUNTS.items()]
        folder = simulation.write_night(
            tmp_path, 0, checks, timings, params={"calls": {"op": calls}} | params
        )
        return opbench.load_run(folder)

    return make


def totals(run, column="saved_us"):
    frame = savings.of_run(run).frame
    return frame[frame["op"] == savings.ALL_OPS].set_index("backend")[column].dropna().to_dict()


def test_each_time_is_weighted_by_its_count(make_run):
    expected = {"pytorch": 0, "small": 600, HOSTILE: 800, savings.DISPATCHED: 600, savings.FASTEST: 2600}
    assert totals(make_run()) == pytest.approx(expected)


@pytest.mark.parametrize("fault", ["wrong", "suspect", "disturbed"])
def test_a_wrong_suspect_or_disturbed_backend_saves_nothing(make_run, fault):
    run = make_run(**{fault: ["small"]})
    assert totals(run) == pytest.approx({"pytorch": 0, HOSTILE: 800, savings.FASTEST: 1800})
    assert "As dispatched: not known, since op goes to small" in savings.of_run(run).headline
    assert ("failed validation" in savings.of_run(run).for_reading().to_string()) == (fault == "wrong")


def test_nothing_is_saved_against_a_disturbed_reference(make_run):
    assert savings.of_run(make_run(disturbed=["pytorch"])).headline == "None of the model's calls was timed."


def test_a_call_that_a_backend_does_not_serve_stays_with_the_reference(make_run):
    run = make_run(TIMES | {"small": {1: 2}})
    assert (totals(run)["small"], totals(run, "served")["small"]) == (pytest.approx(800), 100)


def test_the_baseline_needs_no_row_of_its_own(make_run):
    assert totals(make_run({"small": TIMES["small"]}), "time_us")["pytorch"] == pytest.approx(3000)


def test_calls_that_were_not_timed_are_said(make_run):
    assert "left out 2 calls" in savings.of_run(make_run({"pytorch": {1: 10}})).notes[0]


def test_a_saving_within_its_interval_is_inconclusive(make_run):
    shares = savings.of_run(make_run(width=0.3)).for_reading().set_index(["op", "backend"])["share"]
    assert (shares["op", "small"], shares["op", HOSTILE]) == ("inconclusive", "27%")


def test_both_reports_say_it_and_users_text_stays_text(make_run):
    run = make_run(not_reproduced=[HOSTILE])
    drawn, found = figures._one_pass(run), recent_changes.of_run(run)
    assert drawn[0].file.exists()
    for shown in (Elements(page.render(run, drawn, found)), from_markdown(summary.render(run, drawn, found))):
        text = shown.text.replace("\u200b", "")
        assert "The model's 102 calls: 3 ms on pytorch. As dispatched: 2.4 ms." in text
        assert f"Not reproduced: {HOSTILE}" in text
        assert "img" in shown.tags


def test_a_run_from_before_calls_has_no_savings_and_no_change_of_params(make_run):
    run = make_run(calls={}, not_reproduced=[])
    assert savings.of_run(run) is None
    assert environment.differences(run.meta | {"params": {}}, run.meta) == []
