"""What each backend would save in one pass of a model: its timings, weighted by the params' call counts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from opbench.plots.units import format_us
from opbench.store import Run, ranking
from opbench.store.ranking import REFERENCE
from opbench.text import plural

ALL_OPS = "all ops"
DISPATCHED, FASTEST = "(as dispatched)", "(fastest of each call)"
EXPLANATION = (
    "Each call's time is multiplied by its count. Savings are against each op's reference, which need not be "
    "the model's own code, and the calls were timed alone: time the whole model before you quote a gain. "
    "A call that a backend did not serve stays with pytorch. Intervals add up the calls' 95% intervals."
)

# A backward pass of the first calls the second, and a capture records both, since they are tuned apart.
_CONVOLUTIONS = ("conv2d", "fused_conv2d", "graph_conv2d")
_CONVOLUTION_GRADIENTS = ("conv2d_input_grad", "conv2d_filter_grad")
_BASELINE = {"speedup": 1.0, "speedup_low": 1.0, "speedup_high": 1.0}

Row = dict[str, Any]


@dataclass(frozen=True)
class _CountedCall:
    op: str
    count: int
    rows: Mapping[str, Row]  # by backend: those that may be ranked
    dispatched: str

    @property
    def baseline_us(self) -> float:
        return self.count * self.rows[REFERENCE]["median_us"]

    def served_by(self, backend: str) -> Row | None:
        if backend == FASTEST:
            return max(self.rows.values(), key=lambda row: row["speedup"])
        return self.rows.get(self.dispatched if backend == DISPATCHED else backend)


@dataclass(frozen=True)
class Savings:
    frame: pd.DataFrame  # op, backend, calls, served, time_us, saved_us, low_us, high_us, reason
    notes: list[str]

    @property
    def headline(self) -> str:
        totals = {row["backend"]: row for row in self.frame[self.frame["op"] == ALL_OPS].to_dict("records")}
        if not totals:
            return "None of the model's calls was timed."
        reference = totals[REFERENCE]
        parts = [
            f"The model's {plural(reference['calls'], 'call')}: {format_us(reference['time_us'])} on pytorch."
        ]
        for backend, subject in (
            (DISPATCHED, "As dispatched"),
            (FASTEST, "With the fastest correct backends"),
        ):
            if row := totals.get(backend):
                parts.append(f"{subject}: {row['reason'] or format_us(row['time_us'])}.")
        return " ".join(parts)

    @property
    def by_op(self) -> pd.DataFrame:
        """The lines of single ops that have figures."""
        return self.frame[(self.frame["op"] != ALL_OPS) & (self.frame["reason"] == "")]

    def for_reading(self) -> pd.DataFrame:
        lines = [
            (
                row["op"],
                row["backend"],
                *(("", "", "", "") if row["reason"] else _figures(row)),
                row["reason"],
            )
            for row in self.frame.to_dict("records")
        ]
        columns = ["op", "backend", "calls served", "time", "saves", "share", "reason"]
        table = pd.DataFrame(lines, columns=columns)
        return table if table["reason"].any() else table.drop(columns="reason")


def of_run(run: Run) -> Savings | None:
    """The savings of a run, on the wall clock. None if its params hold no calls."""
    if not run.meta["params"].get("calls"):
        return None
    notes = [f"Not reproduced: {note}" for note in run.meta["params"].get("not_reproduced", [])]
    calls = _calls(run)
    barred = ranking.unranked(run.checks, run.timings, run.missing)
    for op in run.meta["params"]["calls"]:
        if lost := sum(call.count for call in calls if call.op == op and REFERENCE not in call.rows):
            notes.append(f"{op}: left out {plural(lost, 'call')}, which no sound wall-clock timing covers.")
    calls = [call for call in calls if REFERENCE in call.rows]
    tried = run.timings[run.timings["status"] != "skipped"]
    counted = calls
    if _trains_convolutions(run) and any(call.op in _CONVOLUTION_GRADIENTS for call in calls):
        counted = [call for call in calls if call.op not in _CONVOLUTION_GRADIENTS]
        notes.append(
            f"The total leaves out {' and '.join(_CONVOLUTION_GRADIENTS)}: the convolutions' times hold them."
        )
    lines = _lines(ALL_OPS, counted, [DISPATCHED, FASTEST], barred) if counted else []
    for op in dict.fromkeys(call.op for call in calls):
        refused = [name for name in tried.loc[tried["op"] == op, "backend"].unique() if (op, name) in barred]
        lines += _lines(op, [call for call in calls if call.op == op], refused, barred)
    columns = ["op", "backend", "calls", "served", "time_us", "saved_us", "low_us", "high_us", "reason"]
    return Savings(pd.DataFrame(lines, columns=columns), notes)


def _trains_convolutions(run: Run) -> bool:
    by_op = run.meta["params"]["calls"]
    return any(call["direction"] != "forward" for op in _CONVOLUTIONS for call in by_op.get(op, ()))


def _calls(run: Run) -> list[_CountedCall]:
    from opbench.targets.calls import cases_of

    def key(row: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(row[name] for name in ranking.TIMED_CASE if name != "device")

    rows: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in ranking.ranked(run.checks, run.timings, run.missing).to_dict("records"):
        if not row["suspect"] and row["speedup"] > 0:
            rows.setdefault(key(row), {})[row["backend"]] = row
    for own_rows in rows.values():  # the baseline is always timed, but has no row unless `backends` lists it
        any_row = next(iter(own_rows.values()))
        own_rows.setdefault(REFERENCE, _BASELINE | {"median_us": any_row["median_us"] * any_row["speedup"]})
    picks = {key(row): row["dispatched"] for row in run.timings.to_dict("records") if row["dispatched"]}
    calls = []
    for op, own in run.meta["params"]["calls"].items():
        for case in cases_of(op, own, ""):
            found = key(case.key("") | {"direction": case.call["direction"], "clock": "wall"})
            calls.append(_CountedCall(op, case.call["count"], rows.get(found, {}), picks.get(found, "")))
    return calls


def _lines(
    op: str, calls: list[_CountedCall], more: Iterable[str], barred: Mapping[tuple[str, str], str]
) -> list[Row]:
    """A line for each backend: the reference, and then the greatest saving first."""
    backends = dict.fromkeys([REFERENCE, *(name for call in calls for name in call.rows), *more])
    reference, *lines = (_line(name, calls, barred.get((op, name), "")) | {"op": op} for name in backends)
    return [
        reference,
        *sorted(lines, key=lambda line: (bool(line["reason"]), -float(line.get("saved_us", 0)))),
    ]


def _line(backend: str, calls: list[_CountedCall], why_barred: str) -> Row:
    line: Row = {"backend": backend, "calls": sum(call.count for call in calls), "served": 0}
    if why_barred:
        return line | {"reason": f"not ranked: {why_barred}"}
    served = [(call, row) for call in calls if (row := call.served_by(backend))]
    if backend == DISPATCHED and (
        lost := next((call for call in calls if not call.served_by(backend)), None)
    ):
        picked = (
            f"goes to {lost.dispatched}, which is not ranked" if lost.dispatched else "has no recorded choice"
        )
        return line | {"reason": f"not known, since {lost.op} {picked}"}
    # From the paired speed-ups, in which the machine's drift has cancelled.
    for name, speedup in (("saved_us", "speedup"), ("low_us", "speedup_low"), ("high_us", "speedup_high")):
        line[name] = sum(call.baseline_us * (1 - 1 / (row[speedup] or math.ulp(0))) for call, row in served)
    time = sum(call.baseline_us for call in calls) - line["saved_us"]
    return line | {"served": sum(call.count for call, _ in served), "time_us": time, "reason": ""}


def _figures(row: Row) -> tuple[str, str, str, str]:
    served, time = f"{row['served']:,} of {row['calls']:,}", format_us(row["time_us"])
    if row["backend"] == REFERENCE:
        return served, time, "baseline", ""
    saves = f"{_signed(row['saved_us'])} [{_signed(row['low_us'])}, {_signed(row['high_us'])}]"
    share = f"{row['saved_us'] / (row['time_us'] + row['saved_us']):.0%}"
    return served, time, saves, "inconclusive" if row["low_us"] < 0 < row["high_us"] else share


def _signed(microseconds: float) -> str:
    return f"{'-' if microseconds < 0 else ''}{format_us(abs(microseconds))}"
