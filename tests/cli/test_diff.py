"""`opbench diff`, on simulated runs."""

import re
import sys

import numpy as np
import pytest

import opbench
from opbench import cli
from opbench.changes.runs import diff_runs
from opbench.report.diff import closing
from opbench.workbench import simulation

CHECKS, TIMINGS = simulation.small_frames()
SLOW = simulation.with_medians(TIMINGS, TIMINGS["median_us"] * np.where(TIMINGS["backend"] == "cpp", 2, 1))
WRONG = CHECKS.assign(status=np.where(CHECKS["backend"] == "cpp", "wrong", "ok"))
OTHER_MACHINE = {"hardware": {"cpu": "Another", "cores": 2, "memory_gib": 8, "gpus": []}}


@pytest.mark.parametrize(
    ("checks", "timings", "meta", "code", "words"),
    [
        (CHECKS, TIMINGS, {}, 0, "nothing is slower beyond the noise"),
        (CHECKS, SLOW, {}, 1, "Slower: cpp"),
        (WRONG, TIMINGS, {}, 1, "Newly failing: cpp"),
        (CHECKS.query("backend != 'cpp'"), TIMINGS.query("backend != 'cpp'"), {}, 1, "Vanished: cpp"),
        (CHECKS, SLOW, OTHER_MACHINE, 0, "Hardware differs: cpu Simulated CPU → Another"),
        (CHECKS, TIMINGS, {"versions": {"torch": "3"}}, 0, "Versions differ: torch 2.12.0 → 3"),
        (*simulation.small_frames(("other",)), {}, 1, "Nothing could be compared"),
        (CHECKS, TIMINGS, {"format_version": 2}, 2, "upgrade opbench"),
    ],
)
def test_verdicts(tmp_path, monkeypatch, capsys, checks, timings, meta, code, words):
    base = simulation.write_night(tmp_path, 0, CHECKS, TIMINGS)
    head = simulation.write_night(tmp_path, 1, checks, timings, **meta)
    monkeypatch.setattr(sys, "argv", ["opbench", "diff", str(base), str(head)])
    with pytest.raises(SystemExit) as leaving:
        cli.main()
    assert words in "".join(capsys.readouterr())
    assert leaving.value.code == code


def test_a_move_that_may_be_an_outlier_is_named_and_does_not_fail(tmp_path):
    factors = np.ones(len(TIMINGS))
    factors[[0, 5]] = 1.5, 1.8  # the reference on one case, and cpp on another
    base = simulation.write_night(tmp_path, 0, CHECKS, TIMINGS)
    head = simulation.write_night(
        tmp_path, 1, CHECKS, simulation.with_medians(TIMINGS, TIMINGS["median_us"] * factors)
    )
    diff = diff_runs(opbench.load_run(base), opbench.load_run(head))
    assert diff.ok
    assert "or outliers: 2 rows. The largest is rmsnorm / cpp, +80% at" in "\n".join(closing(diff))


def test_a_shift_beyond_what_is_discounted_is_told_whole(tmp_path):
    base = simulation.write_night(tmp_path, 0, CHECKS, TIMINGS)
    slower = simulation.with_medians(TIMINGS, TIMINGS["median_us"] * 3)
    head = simulation.write_night(tmp_path, 1, CHECKS, slower)
    diff = diff_runs(opbench.load_run(base), opbench.load_run(head))
    assert not diff.ok
    assert re.search(
        r"3\.0.\)\. That is put down to the machine, up to a factor of 2", "\n".join(closing(diff))
    )
