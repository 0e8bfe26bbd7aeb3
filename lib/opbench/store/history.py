"""A results folder as a history: the runs of one kind of machine, oldest first, and their series."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from opbench.errors import UsageError, os_error_means
from opbench.store.environment import machine_of
from opbench.store.runs import Run, load_run
from opbench.store.series import Collector, Series
from opbench.store.writing import RUN_NAME

NOT_IN_HISTORY = ("pr", "example")  # kinds of run that are no part of a history


class SkippedRunWarning(UserWarning):
    """A run that is damaged, or of a newer format, was left out."""


@dataclass(frozen=True)
class History:
    runs: list[Run]
    times: Series  # `median_us` of the backends that passed in that run
    errors: Series  # `margin` of the checks that passed
    skipped: dict[str, str]  # folder name -> why it cannot be read
    elsewhere: list[Run]  # of other hardware
    set_aside: int  # timings taken with other threads, cache or device than their series' newest
    on_busy_cpu: int  # timings that were disturbed, or taken on fewer threads

    def of_ops(self, ops: list[str]) -> "History":
        times, errors = (series.where(series.keys["op"].isin(ops)) for series in (self.times, self.errors))
        return replace(self, times=times, errors=errors)

    def __repr__(self) -> str:
        return f"<history: {len(self.runs)} runs, {len(self.times.keys)} timing series>"


def load_history(
    results: str | os.PathLike[str], *, until: Run | None = None, last: int | None = None
) -> History:
    """The runs in `results` that were made on the same hardware as the newest.

    Args:
        until: end with this run instead, and follow its hardware. It may lie in another folder.
        last: how many runs at most.
    """
    history = read_history(Path(results).expanduser(), until, last)
    for name, why in history.skipped.items():
        warnings.warn(f"skipped the run {name}: {why}", SkippedRunWarning, stacklevel=2)
    return history


def read_history(results: Path, until: Run | None = None, last: int | None = None) -> History:
    """As `load_history`, for callers that show `skipped` themselves."""
    found, skipped = _open_all(results, until)
    collector, runs, elsewhere = Collector(), list[Run](), []
    if until:
        until.require_described()
        collector.add(until)
        runs.append(until)
        found = [run for run in found if _order(run) < _order(until)]
    for run in sorted(found, key=_order, reverse=True):
        if len(runs) == last:
            break
        if runs and machine_of(run.meta) != machine_of(runs[0].meta):
            elsewhere.append(run)
            continue
        try:
            collector.add(run)
        except UsageError as error:
            skipped[run.path.name] = str(error)
        else:
            runs.append(run if run.complete else Run(run.path, run.meta))  # let go of its journals' rows
    (times, set_aside), (errors, _) = collector.series("timings"), collector.series("checks")
    skipped = dict(sorted(skipped.items()))
    return History(runs[::-1], times, errors, skipped, elsewhere[::-1], set_aside, collector.on_busy_cpu)


def _order(run: Run) -> tuple[float, str]:
    return run.started.timestamp(), run.path.name


def _open_all(results: Path, known: Run | None) -> tuple[list[Run], dict[str, str]]:
    if os.path.isfile(results / "run.json"):  # noqa: PTH113 (pathlib raises where it may not look)
        raise UsageError(f"{results} is one run; a history is the folder that holds runs")
    with os_error_means(f"cannot read the results folder {results}"):
        folders = {path.resolve() for path in results.iterdir() if path.name != "latest" and _is_run(path)}
    runs, skipped = [], {}
    for folder in folders - {known and known.path}:
        try:
            run = load_run(folder)
            if run.meta.get("kind") not in NOT_IN_HISTORY:
                run.require_described()
                runs.append(run)
        except UsageError as error:
            skipped[folder.name] = str(error)
    return runs, skipped


def _is_run(path: Path) -> bool:
    """Whether a folder has a run's name or a run's file. It may have been renamed, or have lost files."""
    marks = (path / "run.json", path / "timings.parquet")
    return os.path.isdir(path) and bool(RUN_NAME.fullmatch(path.name) or any(map(os.path.lexists, marks)))  # noqa: PTH112
