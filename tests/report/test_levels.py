"""Warnings and refusals in a run's report, between runs, and in a pull request's comment."""

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from check_rows import REFUSAL, WARNING, finding, found, frame, row, skipped
from pages import Elements

import opbench
from opbench.changes.runs import diff_runs
from opbench.changes.statuses import Kind, by_finding, classify
from opbench.pr.findings import of_rows
from opbench.report import diff, findings, page, recent_changes, summary
from opbench.report.pr import comment, junit
from opbench.report.pr.outcome import Outcome
from opbench.workbench import simulation

SIDES = SimpleNamespace(base={"op": SimpleNamespace(backends=["mine", "pytorch"])})
EMPTY = "rows=4 cols=0"
MUTATION = finding(cause="mutates_input", symptom="mutation: x")
SOUND = [row(), row("argument.scalar"), row("shape.empty", EMPTY)]


def doubtful(strict=False):
    warned = found("argument.scalar", WARNING, strict=strict)
    return [row(), warned, found("shape.empty", REFUSAL, shape=EMPTY, strict=strict)]


def night(folder, number, rows):
    timings = simulation.timings_frame([], [])
    return opbench.load_run(simulation.write_night(folder, number, frame(*rows), timings))


def texts(run):
    recent = recent_changes.of_run(run)
    said = "\n".join(findings.in_words(run, recent.verdict))
    return said, summary.render(run, [], recent), Elements(page.render(run, [], recent)).text


def test_a_run_shows_every_cause_and_what_was_not_checked(tmp_path):
    errors = [
        found("shape.odd", finding(cause="exception", symptom=f"Error{n}!"), shape=f"n={n}")
        for n in range(25)
    ]
    wide = skipped("shape.long", "rows=4 cols=4099", "over_budget", "over the time budget: slow")
    for text in texts(night(tmp_path, 0, [*doubtful(), *errors, wide])):
        assert all(f"Error{n}!" in text for n in range(25))
        assert text.index("Error24!") < text.index("value: eps") < text.index("refuses cols=0")
        assert "1 warning and 1 refusal" in text and "cols=4099 (over the time budget)" in text


def test_a_run_blames_a_crashed_reference(tmp_path):
    crash = found("shape.long", finding(cause="reference_crash"), status="crashed")
    run = night(tmp_path, 0, [row(), row(backend="pytorch"), crash])
    assert not run.ok and findings.verdict(run).startswith("Failed: the reference of op crashed.")
    overview = findings.overview(run.checks, run.timings)
    assert list(overview.query("result == 'FAILED'")["backend"]) == ["pytorch"]


@pytest.mark.parametrize("strict", [False, True])
def test_between_runs_a_new_warning_or_refusal_fails_only_if_strict(tmp_path, strict):
    base, head = night(tmp_path, 0, SOUND), night(tmp_path, 1, doubtful(strict))
    compared = diff_runs(base, head)
    assert [change.kind for change in compared.changes] == [Kind.WARNED, Kind.REFUSED]
    assert (head.ok, compared.ok, diff_runs(head, head).ok) == (not strict, not strict, True)
    assert diff.verdict(compared).endswith("New warning: mine of op. New refusal: mine of op.")
    assert "a new refusal in 1 row" in texts(head)[1]


def raised(line):
    return finding(cause="exception", symptom=f"KeyError at k.py:{line}")


@pytest.mark.parametrize(
    ("base", "head", "kinds"),
    [
        (found("p", WARNING), found("p", WARNING), [Kind.KNOWN]),
        (found("p", WARNING), found("p", WARNING, strict=True), [Kind.STILL_FAILING]),
        (found("p", WARNING, strict=True), found("p"), [Kind.BROKE]),
        (found("p", REFUSAL), found("p", WARNING), [Kind.WARNED]),
        (found("p", WARNING), row("p"), [Kind.FIXED]),
        (found("p", REFUSAL, strict=True), skipped("p", "", "declined"), [Kind.UNMEASURED]),
        (found("p", raised(7)), found("p", REFUSAL), [Kind.REFUSED]),
        (found("p", MUTATION), found("p", finding(), MUTATION), [Kind.BROKE, Kind.STILL_FAILING]),
        (found("p", raised(7), MUTATION), found("p", MUTATION, raised(9)), [Kind.STILL_FAILING] * 2),
        (found("p", symptom=""), found("p", finding(), MUTATION), [Kind.STILL_FAILING] * 2),
    ],
)
def test_each_finding_of_a_row_is_compared_on_its_own(base, head, kinds):
    assert classify(by_finding([(head, base)])) == kinds


@pytest.mark.parametrize("strict", [False, True])
def test_a_pull_requests_new_warnings_and_refusals_fail_only_if_strict(outcome_of, tmp_path, strict):
    found = of_rows(list(zip(doubtful(strict), SOUND, strict=True)), [], SIDES)
    outcome_of([1], found, gaps="Not checked: float16 (declined).").save(tmp_path)
    outcome = Outcome.load(tmp_path)
    assert comment.verdict(outcome).startswith(
        f"{'Failed' if strict else 'Passed'}: 1 new warning, 1 new refusal"
    )
    text, tests = comment.render(outcome, {}), junit.render(outcome).decode()
    assert "Not checked: float16" in text.partition("\n")[0]
    assert "#### New warnings" in text and "Remedy: deviations" in text and "anished" not in text
    assert all("refuses cols=0" in each and "value: eps" in each for each in (text, tests))
    assert ElementTree.fromstring(tests.encode()).get("failures") == str(int(strict))


def test_a_comparison_stored_before_levels_still_opens(outcome_of, tmp_path):
    outcome_of([1], of_rows([(found("base"), row())], [], SIDES)).save(tmp_path)
    stored = json.loads((tmp_path / "comparison.json").read_text())
    del stored["gaps"], stored["properties"], stored["findings"][0]["level"], stored["findings"][0]["remedy"]
    (tmp_path / "comparison.json").write_text(json.dumps(stored))
    assert comment.verdict(Outcome.load(tmp_path)).startswith("Failed: 1 new failure")
