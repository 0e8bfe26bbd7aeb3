"""Real runs of every released format open whole. Never rewrite these fixtures: add one."""

import csv
import shutil
from pathlib import Path

import pytest

import opbench
from opbench.changes.runs import diff_runs
from opbench.report import findings, write_report
from opbench.store.runs import FORMAT

FORMATS = Path(__file__).with_name("formats")
VERSIONS = range(1, FORMAT + 1)


def copied(folder, tmp_path):
    return opbench.load_run(shutil.copytree(folder, tmp_path / folder.name))


def assert_whole(run):
    for table in ("checks", "timings"):
        with (run.path / f"{table}.csv").open(newline="") as file:
            written = list(csv.DictReader(file))
        frame = getattr(run, table)
        assert set(written[0]) <= set(frame.columns)
        assert [row["status"] for row in written] == list(frame["status"])
    assert [float(row["median_us"] or "nan") for row in written] == pytest.approx(
        list(frame["median_us"]), nan_ok=True
    )


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_opens_reports_and_compares(tmp_path, version):
    run = copied(FORMATS / f"run-{version}", tmp_path)
    assert_whole(run)
    write_report(run)
    assert (run.path / "summary.md").read_text().startswith("# Failed: off_by_one of double")
    assert diff_runs(run, run).ok


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_opens_from_its_journals_alone(tmp_path, version):
    run = copied(FORMATS / f"run-{version}", tmp_path)
    for file in run.path.glob("*.parquet"):
        file.unlink()
    assert_whole(run)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_pull_requests_run_opens_and_reports(tmp_path, version):
    run = copied(FORMATS / f"pr-{version}", tmp_path)
    assert_whole(run)
    write_report(run)
    assert findings.verdict(run).startswith("Failed: 1 new failure")
    assert "Failed: 1 new failure" in (run.path / "summary.md").read_text()


def test_the_example_opens():
    run = opbench.load_run(Path(__file__).parents[2] / "results/example")
    assert_whole(run)
    assert run.ok
