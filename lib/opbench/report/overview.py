"""The table of a run's backends, with a line for each, and the sentences that go with it."""

import math
import statistics
from collections.abc import Iterable

import pandas as pd

from opbench.plots.baselines import (
    PYTORCHS_OWN,
    baselines_in_words,
    has_disturbed_speedup,
    without_disturbed_speedups,
)
from opbench.statuses import (
    FAILURES,
    OF_THE_OP,
    REFERENCE_CRASHED,
    REFUSED,
    WARNED,
    unavailable_backends,
)
from opbench.store import Run, ranking
from opbench.text import listed
from opbench.validation import results
from opbench.validation.grouping import records
from opbench.validation.plan import PROPERTIES

_OUTCOMES = (*FAILURES, REFERENCE_CRASHED, WARNED, REFUSED)
OVER_REFERENCE = f"over {ranking.REFERENCE}"


def overview(
    checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None = None
) -> pd.DataFrame:
    """A line for each op and backend, failures first. Speed-ups are a geometric mean and a range.

    `speed-up` is over the fastest of PyTorch's own in each case, and `against` names those.
    Backends that are not installed have no line: `not_installed` names them.
    """
    barred = ranking.unranked(checks, timings, missing)
    ranked = ranking.compared(checks, timings, missing)
    best = ranking.winners(ranked)
    ranked = without_disturbed_speedups(ranked).assign(spoilt=has_disturbed_speedup(ranked))
    lost = checks.iloc[:0] if missing is None else missing[missing["table"] == "checks"]
    pairs = pd.concat([rows[["op", "backend"]] for rows in (checks, lost, timings)]).drop_duplicates()
    failed_ops = {op for rows in (checks, timings) for op in rows.loc[rows["cause"].isin(OF_THE_OP), "op"]}
    unchecked = ranking.unchecked_ops(checks)
    absent = set(_not_installed(checks, timings)) - set(ranking.backends_in(lost))
    lines = []
    for op, backend in (pair for pair in ranking.backends_in(pairs) if pair not in absent):
        own_checks, own_timings, own_lost, own_ranked, own_wins = (
            rows[(rows["op"] == op) & (rows["backend"] == backend)]
            for rows in (checks, timings, lost, ranked, best)
        )
        was_timed = (own_timings["status"] != "skipped").any()
        speed = "not ranked" if was_timed and (op, backend) in barred else _speed(own_ranked)
        entered = (~own_ranked["disturbed"]).sum()
        wins = f"{(own_wins['tied_with'] == '').sum()} of {entered}" if entered else ""
        emulated = ((own_checks["mode"] == "emulated") & (own_checks["status"] != "skipped")).any()
        name = f"{backend} (emulated)" if emulated else backend
        if backend in (ranking.REFERENCE, "") and op in failed_ops:
            outcome = "FAILED"
        else:
            outcome = _result(own_checks, own_timings, len(own_lost))
        if backend == ranking.REFERENCE and op in unchecked and outcome == "passed":
            outcome = "not checked"  # it was only compared with itself
        against = ", ".join(each for each in PYTORCHS_OWN if each in set(own_ranked["torch_baseline"]))
        speeds = (speed, "" if speed.startswith("baseline") else against, _mean(own_ranked["speedup"]))
        lines.append(
            (
                op,
                name,
                outcome,
                *speeds,
                wins,
                _tally(own_checks),
                *results.properties(records(own_checks)).values(),
            )
        )
    ops = list(dict.fromkeys(pairs["op"]))
    lines.sort(key=lambda line: (line[2] != "FAILED", ops.index(line[0])))
    columns = ["op", "backend", "result", "speed-up", "against", OVER_REFERENCE, "fastest in", "checks"]
    frame = pd.DataFrame(lines, columns=[*columns, *PROPERTIES])
    return frame.drop(columns=[name for name in PROPERTIES if (frame[name] == "").all()])


def _not_installed(checks: pd.DataFrame, timings: pd.DataFrame) -> list[tuple[str, str]]:
    rows = pd.concat([table[["op", "backend", "status", "cause"]] for table in (checks, timings)])
    return unavailable_backends(rows.itertuples(index=False))


def not_installed(run: Run) -> str:
    """A sentence on the backends that `overview` leaves out, or nothing."""
    ops: dict[str, list[str]] = {}
    for op, backend in _not_installed(run.checks, run.timings):
        ops.setdefault(backend, []).append(op)
    named = [f"{backend} ({listed(own, 3)})" for backend, own in ops.items()]
    return f"Not available here, so not checked: {'; '.join(named)}." if named else ""


def baselines(run: Run) -> str:
    """What the speed-ups of the run's `overview` are over."""
    return baselines_in_words(ranking.compared(run.checks, run.timings, run.missing))


def _result(checks: pd.DataFrame, timings: pd.DataFrame, missing: int) -> str:
    if len(ranking.own_failures(checks)) or len(ranking.own_failures(timings)):
        return "FAILED"
    if missing or len(ranking.failures(checks)):
        return "unfinished"
    return "passed" if (checks["status"] == "ok").any() else "not checked"


def _tally(checks: pd.DataFrame) -> str:
    found = results.tally(records(checks))
    return ", ".join(f"{found[word]} {word}" for word in (*_OUTCOMES, "ok", "skipped") if found[word])


def _speed(timings: pd.DataFrame) -> str:
    if timings.empty:
        return "not timed"
    if spoilt := timings["spoilt"].sum():
        rest = timings[~timings["spoilt"]]
        return f"{_speed(rest)}, {spoilt} disturbed" if len(rest) else "disturbed"
    if (timings["backend"] == timings["torch_baseline"]).all():
        return "baseline"
    if not (ratios := _finite(timings["torch_speedup"])):
        return "no baseline"
    return _mean(ratios) + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")


def _finite(speedups: Iterable[float]) -> list[float]:
    return [ratio for ratio in speedups if 0 < ratio < math.inf]


def _mean(speedups: Iterable[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x" if (ratios := _finite(speedups)) else ""
