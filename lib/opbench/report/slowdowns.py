"""What is slower in a history's newest run: recent steps, and jumps too new to be called steps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opbench.changes import unpaired
from opbench.changes.runs import sound_timings
from opbench.changes.trends import EVERY_BACKEND
from opbench.plots.units import format_us
from opbench.report import findings
from opbench.report.history import HistoryReport, change
from opbench.store import environment, robust
from opbench.store.robust import Matrix
from opbench.text import plural

RECENT_RUNS = 14
TREND_RUNS = 30
_USUAL_RUNS = 9  # their median stays at the old level until a step has the runs to be confirmed


@dataclass(frozen=True)
class Slowdown:
    """The worst series of a backend."""

    op: str
    backend: str
    ratio: float
    detail: str
    when: str
    is_confirmed: bool
    trend: Matrix
    changed_at: int  # in `trend`

    @property
    def title(self) -> str:
        who = (
            f"{self.op}, the reference too"
            if self.backend == EVERY_BACKEND
            else f"{self.op} / {self.backend}"
        )
        return f"{who}: {change(self.ratio)}"


def slowdowns(report: HistoryReport) -> list[Slowdown]:
    """One for each backend that is slower: confirmed ones first, then the worst first."""
    steps = _recent_steps(report)
    known = {row["column"] for row in steps}
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in [*steps, *(row for row in _jumps(report) if row["column"] not in known)]:
        groups.setdefault((row["op"], row["backend"]), []).append(row)
    found = [_worst(report, rows) for rows in groups.values()]
    return sorted(found, key=lambda each: (not each.is_confirmed, -each.ratio))


def _recent_steps(report: HistoryReport) -> list[dict[str, Any]]:
    """The recent steps upwards that the newest run still shows."""
    values, bound = report.timeline.series.values, 1 + report.threshold
    return [
        row | {"is_confirmed": True}
        for row in report.timeline.steps.to_dict("records")
        if min(row["ratio"], row["now"] / row["before"]) >= bound
        and values[-1, row["column"]] >= row["before"] * math.sqrt(bound)
        and np.isfinite(values[row["at"] :, row["column"]]).sum() <= RECENT_RUNS
    ]


def _jumps(report: HistoryReport) -> list[dict[str, Any]]:
    """The newest run against the usual time of the runs before it."""
    runs, times = report.history.runs, report.history.times
    rows = sound_timings(runs[-1]).merge(times.keys.reset_index(names="column"))
    earlier = times.values[:-1, rows["column"].to_numpy(int)]
    usual = robust.median(robust.last(earlier, _USUAL_RUNS))
    rows = rows.assign(before_us=usual, after_us=rows["median_us"], error=rows["error"] * math.sqrt(2))
    is_known = rows["before_us"].notna().to_numpy()
    since = runs[max(len(runs) - 1 - _USUAL_RUNS // 2, 0)]
    same_reference = not environment.moves_the_reference(environment.differences(since.meta, runs[-1].meta))
    judged = unpaired.judge(
        rows[is_known], earlier[:, is_known], report.threshold, same_reference=same_reference
    ).rows
    return [
        row
        | {"before": row["before_us"], "after": row["after_us"], "is_confirmed": False}
        | _onset(times.values[:, row["column"]], math.sqrt(row["before_us"] * row["after_us"]))
        for row in judged[judged["verdict"] == "slower"].to_dict("records")
    ]


def _onset(values: Matrix, halfway: float) -> dict[str, int]:
    last_old = int(np.flatnonzero(values <= halfway)[-1])
    at = last_old + 1 + int(np.isfinite(values[last_old + 1 :]).argmax())
    return {"last_old": last_old, "at": at, "first_new": at}


def _worst(report: HistoryReport, rows: list[dict[str, Any]]) -> Slowdown:
    row = max(rows, key=lambda row: (row["is_confirmed"], row["ratio"]))
    others = len({each["column"] for each in rows}) - 1
    detail = f"every backend, {row['clock']} clock"
    if row["backend"] != EVERY_BACKEND:
        detail = f"{format_us(row['before'])} → {format_us(row['after'])} at {findings.case_in_words(row)}"
        detail += f", and {plural(others, 'other case')}" if others else ""
    between = report.between(row["last_old"], row["first_new"])
    when = "; ".join(
        filter(None, (f"Between {between['between']}: {between['commits']}", between["also changed"]))
    )
    values = report.timeline.series.values[:, row["column"]]
    first = max(min(len(values) - TREND_RUNS, row["last_old"]), 0)
    trend = values[first:], row["at"] - first
    return Slowdown(row["op"], row["backend"], row["ratio"], detail, when, row["is_confirmed"], *trend)
