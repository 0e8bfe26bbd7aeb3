"""Which backends may be ranked, and which of those is fastest. Nothing wrong or disturbed wins."""

import pandas as pd

from opbench.plots.baselines import REFERENCE, TIMED_CASE, on_fewer_threads, without_disturbed_speedups
from opbench.profiling.measures import Counts, breaches
from opbench.statuses import FAILURES, OF_THE_OP
from opbench.validation import coverage
from opbench.validation.grouping import records


def failures(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"].isin(FAILURES)]


def own_failures(rows: pd.DataFrame) -> pd.DataFrame:
    """The failures for which the row's backend is to blame, and not its op."""
    return failures(rows[~rows["cause"].isin(OF_THE_OP)] if "cause" in rows else rows)


def failed_profiles(profiles: pd.DataFrame, limits: dict[str, float]) -> int:
    """How many profiled calls failed, or are beyond a limit."""
    return sum(row["status"] in FAILURES or any(breaches(Counts(row), limits)) for row in records(profiles))


def unchecked_ops(checks: pd.DataFrame) -> list[str]:
    return list(coverage.unchecked_ops(records(checks)))


def unranked(
    checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None = None
) -> dict[tuple[str, str], str]:
    """(op, backend) -> why it is kept out of rankings and plots. One failure bars it from the whole op."""
    passed = backends_in(checks[checks["status"] == "ok"])
    untested = [pair for pair in backends_in(timings) if pair not in passed and pair[1] != REFERENCE]
    reasons = dict.fromkeys(untested, "none of its checks ran")
    if missing is not None:
        unfinished = backends_in(missing[missing["table"] == "checks"])
        reasons |= dict.fromkeys(unfinished, "its checks did not finish")
    reasons |= dict.fromkeys(backends_in(own_failures(timings)), "it failed while being timed")
    reasons |= dict.fromkeys(backends_in(failures(checks)), "the op itself failed in its checks")
    return reasons | dict.fromkeys(backends_in(own_failures(checks)), "it failed validation")


def passing(checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None = None) -> pd.DataFrame:
    """The `ok` timings of backends that passed, the disturbed ones too."""
    barred = unranked(checks, timings, missing)
    allowed = [pair not in barred for pair in zip(timings["op"], timings["backend"], strict=True)]
    return timings[(timings["status"] == "ok") & pd.Series(allowed, index=timings.index, dtype=bool)]


def ranked(checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None = None) -> pd.DataFrame:
    """The `passing` rows that a busy CPU did not disturb."""
    return _undisturbed(passing(checks, timings, missing))


def repeatable(rows: pd.DataFrame) -> pd.DataFrame:
    """The timings that other runs can be compared with: undisturbed, and on the default threads."""
    return rows[~(rows["disturbed"] | on_fewer_threads(rows))]


def _undisturbed(rows: pd.DataFrame) -> pd.DataFrame:
    return without_disturbed_speedups(rows)[~rows["disturbed"]]


def compared(
    checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The `passing` rows, with speed-ups over the fastest of PyTorch's own among them."""
    from opbench.timing import baselines  # imports torch, which reading a run does not need

    return baselines.among(passing(checks, timings, missing))


def winners(timings: pd.DataFrame) -> pd.DataFrame:
    """The fastest undisturbed row of each case. `tied_with` names those whose interval overlaps its own."""
    cases: dict[tuple[str, ...], list[dict]] = {}
    for row in _undisturbed(timings).to_dict("records"):
        cases.setdefault(tuple(row[name] for name in TIMED_CASE), []).append(row)
    best_rows = []
    for rows in cases.values():
        best, *others = sorted(rows, key=lambda row: row["median_us"])
        tied = [row["backend"] for row in others if not row["low_us"] > best["high_us"]]
        best_rows.append(best | {"tied_with": ", ".join(tied)})
    return pd.DataFrame(best_rows, columns=[*timings.columns, "tied_with"])


def backends_in(rows: pd.DataFrame) -> dict[tuple[str, str], None]:
    """Each op and backend of these rows, once and in order."""
    return dict.fromkeys(zip(rows["op"], rows["backend"], strict=True))
