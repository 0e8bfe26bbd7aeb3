"""Columns that older runs lack, worked out from those they have. Only here is a `reason` ever parsed."""

import re
from typing import TYPE_CHECKING

from opbench.statuses import FAILURES, Cause, Level, disk_full_or

if TYPE_CHECKING:
    import pandas as pd

_NEWER_CHECK_COLUMNS: dict[str, object] = {"launches": float("nan"), "against_itself": False}
_NEWER_CHECK_COLUMNS["shape_given"] = False
_NEWER_CHECK_COLUMNS |= dict.fromkeys(
    ("note", "level", "symptom", "line", "remedy", "also", "left_out", "holds"), ""
)
_KILLED_FOR_MEMORY = r"[^\n]*(out of memory: killed|killed by SIGKILL)"

# By status: how a reason began, and its cause. The first that matches decides.
_WORDINGS = {
    "skipped": {
        r"(outside the domain: the reference failed|not run, after|while loading).*SIGTERM": Cause.TERMINATED,
        r"not run[,:]": Cause.AFTER_FAILURE,
        r"known deviation": Cause.KNOWN_DEVIATION,
        r"declined: |it refuses to keep": Cause.DECLINED,
        rf"(is )?too large for memory|{_KILLED_FOR_MEMORY}": Cause.OUT_OF_MEMORY,
        r"over the|compiles for each shape|[^:]*: the reference failed: no answer": Cause.OVER_BUDGET,
        r"(unavailable: )?(SyntaxError|NameError|.*did not compile)": Cause.BROKEN_SOURCE,
        r"unavailable": Cause.UNAVAILABLE,
        r"outside the domain|the (reference|input factory)": Cause.OUTSIDE_DOMAIN,
        r"runs on |its file defines it only": Cause.OTHER_DEVICE,
        r"it is declared forward-only|it refuses a backward|the op has no backward": Cause.NO_BACKWARD,
        r"(too large for|not supported on) the virtual GPU": Cause.UNSUPPORTED,
        r"does not apply": Cause.NOT_APPLICABLE,
        r"rehearsed|.*never timed": Cause.EMULATED,
        r"cannot be captured": Cause.NOT_CAPTURABLE,
        r"its inputs differ": Cause.INPUTS_DIFFER,
        r"it failed validation": Cause.FAILED_VALIDATION,
        r"": Cause.UNKNOWN,
    },
    "wrong": {
        r".*(does not put it back|the default dtype to a fixed|for the whole process)": Cause.CHANGES_STATE,
        r".*it reuses the memory": Cause.WRONG_RESULT,
        r"change[sd] .* in place|.*(overwrites |writes outside |the shape or strides)": Cause.MUTATES_INPUT,
        r"": Cause.WRONG_RESULT,
    },
    "error": {
        r"the (input factory|op's \w+ function)": Cause.BROKEN_OP,
        r".*did not compile": Cause.BROKEN_SOURCE,
        r"": Cause.EXCEPTION,
    },
    "crashed": {_KILLED_FOR_MEMORY: Cause.OUT_OF_MEMORY, r".*SIGTERM": Cause.TERMINATED, r"": Cause.CRASH},
    "timeout": {r"": Cause.TIMEOUT},
}


def with_new_columns(table: str, rows: "pd.DataFrame") -> "pd.DataFrame":
    """`rows` with `cause` and its table's newer columns filled in wherever they were not recorded."""
    import pandas as pd

    is_availability = table == "availability"
    if table == "profiles" or (not is_availability and "status" not in rows):
        return rows
    statuses = (
        ["ok" if each else "skipped" for each in rows["available"]] if is_availability else rows["status"]
    )
    recorded = zip(rows.get("cause", [""] * len(rows)), statuses, rows["reason"], strict=True)
    causes = [cause or _cause(status, reason, is_availability) for cause, status, reason in recorded]
    rows = rows.assign(cause=pd.Series(causes, rows.index, dtype=str))
    if table != "timings":
        return rows if is_availability else _with_levels(rows)
    rows = rows if "reproduce" in rows else rows.assign(reproduce="")
    rows = rows if "sources" in rows else rows.assign(sources="")
    was_busy = rows["flags"].str.contains(r"\bbusy_cpu\b") & (rows["threads"].fillna(1) > 1)
    return rows.assign(disturbed=rows.get("disturbed", was_busy).fillna(was_busy).astype(bool))


def _with_levels(checks: "pd.DataFrame") -> "pd.DataFrame":
    """Before there were levels, every finding was a failure, and the reference alone was a pass."""
    checks = checks.assign(
        **{name: blank for name, blank in _NEWER_CHECK_COLUMNS.items() if name not in checks}
    )
    is_bare = checks["status"].isin(FAILURES) & (checks["level"] == "")
    return checks.assign(level=checks["level"].mask(is_bare, Level.FAILURE.value))


def _cause(status: str, reason: str, is_availability: bool) -> str:
    if status not in _WORDINGS:
        return ""
    cause = next(cause for start, cause in _WORDINGS[status].items() if re.match(start, reason))
    return disk_full_or(
        Cause.UNAVAILABLE if is_availability and cause == Cause.UNKNOWN else cause, reason
    ).value
