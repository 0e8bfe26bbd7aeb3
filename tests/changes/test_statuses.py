"""One classifier says what happened to a row, for `opbench pr` and for stored runs."""

from types import SimpleNamespace

import numpy as np
import pytest

import opbench
from opbench.changes.statuses import Kind, between_runs, classify
from opbench.pr import findings
from opbench.report.pr.outcome import NEW_FAILURE, OLD_FAILURE, PASSED, UNMEASURED, VANISHED
from opbench.statuses import Cause
from opbench.workbench import simulation

SIDES = SimpleNamespace(base={"op": SimpleNamespace(backends=["mine", "pytorch"])})


def row(state, backend="mine", probe="shape.long", reason="some words"):
    """`state` is a status, or the cause of a skip."""
    status, cause = ("skipped", state.value) if isinstance(state, Cause) else (state, "")
    key = {"op": "op", "backend": backend, "dtype": "float32", "variant": "default", "probe": probe}
    return key | {"status": status, "cause": cause, "reason": reason}


def kinds_in_pr(*pairs):
    return [finding.kind for finding in findings.of_rows(list(pairs), [], SIDES)]


@pytest.mark.parametrize(
    ("base", "head", "kind", "in_pr"),
    [
        ("ok", "ok", Kind.PASSED, PASSED),
        ("ok", "wrong", Kind.BROKE, NEW_FAILURE),
        (None, "wrong", Kind.BROKE, NEW_FAILURE),
        ("wrong", "wrong", Kind.STILL_FAILING, OLD_FAILURE),
        ("wrong", "crashed", Kind.BROKE, NEW_FAILURE),
        ("wrong", "ok", Kind.FIXED, PASSED),
        ("ok", Cause.DECLINED, Kind.VANISHED, VANISHED),
        ("ok", Cause.NO_BACKWARD, Kind.VANISHED, VANISHED),
        ("ok", Cause.KNOWN_DEVIATION, Kind.VANISHED, VANISHED),
        ("ok", Cause.UNAVAILABLE, Kind.VANISHED, NEW_FAILURE),
        ("ok", Cause.BROKEN_SOURCE, Kind.VANISHED, NEW_FAILURE),
        ("ok", Cause.OVER_BUDGET, Kind.UNMEASURED, UNMEASURED),
        ("ok", Cause.OUT_OF_MEMORY, Kind.UNMEASURED, UNMEASURED),
        ("ok", Cause.AFTER_FAILURE, Kind.UNMEASURED, UNMEASURED),
        ("ok", Cause.TERMINATED, Kind.UNMEASURED, UNMEASURED),
        (Cause.DECLINED, Cause.DECLINED, Kind.UNMEASURED, UNMEASURED),
    ],
)
@pytest.mark.parametrize("reason", ["unavailable: NameError", "declined: too much memory"])
def test_the_cause_decides_and_not_the_wording(base, head, kind, in_pr, reason):
    pair = row(head, reason=reason), base and row(base)
    assert (classify([pair]), kinds_in_pr(pair)) == ([kind], [in_pr])


@pytest.mark.parametrize(
    ("base", "kind"),
    [(Cause.AFTER_FAILURE, Kind.STILL_FAILING), (Cause.DECLINED, Kind.BROKE), ("ok", Kind.BROKE)],
)
def test_another_rows_crash_excuses_only_a_row_that_the_base_did_not_reach(base, kind):
    assert classify([(row("crashed"), row("crashed")), (row("crashed"), row(base))])[1] == kind


def test_a_new_backend_must_compile_and_the_op_must_stay_checkable():
    assert kinds_in_pr((row(Cause.BROKEN_SOURCE, "new"), None)) == [NEW_FAILURE]
    assert kinds_in_pr((row(Cause.UNAVAILABLE, "new"), None)) == [UNMEASURED]
    assert kinds_in_pr((row(Cause.OUTSIDE_DOMAIN, "pytorch", "base"), row("ok"))) == [NEW_FAILURE]


def test_rows_that_were_not_measured_are_counted_by_cause():
    causes = [Cause.OVER_BUDGET, Cause.DECLINED, Cause.OVER_BUDGET]
    pairs = [(row(cause, reason=str(number)), None) for number, cause in enumerate(causes)]
    assert [finding.rows for finding in findings.of_rows(pairs, [], SIDES)] == [2, 1]


@pytest.mark.parametrize(
    ("cause", "everywhere", "vanished"),
    [(Cause.OVER_BUDGET, False, 0), (Cause.DECLINED, False, 6), (Cause.OUT_OF_MEMORY, True, 18)],
)
def test_between_runs_an_incidental_skip_counts_only_if_it_takes_the_whole_backend(
    tmp_path, cause, everywhere, vanished
):
    def skipping(rows, chosen):
        chosen = chosen & (rows["backend"] == "cpp")
        return rows.assign(status=np.where(chosen, "skipped", "ok"), cause=np.where(chosen, cause.value, ""))

    checks, timings = simulation.small_frames()
    later = skipping(checks, (checks["probe"] != "base") | everywhere), skipping(timings, everywhere)
    base, head = (
        opbench.load_run(simulation.write_night(tmp_path, night, *frames))
        for night, frames in enumerate([(checks, timings), later])
    )
    assert (
        sum(change.count for change in between_runs([base], head) if change.kind == Kind.VANISHED) == vanished
    )
