"""The ops and the GPU code that a frame of checks did not reach, though nothing failed."""

from typing import TYPE_CHECKING

from opbench.dispatch import REFERENCE

if TYPE_CHECKING:
    import pandas as pd


def unchecked_ops(checks: "pd.DataFrame") -> list[str]:
    """Ops whose every check was skipped. The reference and empty shapes count only alone."""
    unchecked = []
    for op, rows in checks.groupby("op", sort=False):
        for column, weak in (("backend", REFERENCE), ("probe", "shape.empty")):
            rows = rows if (rows[column] == weak).all() else rows[rows[column] != weak]
        if (rows["status"] == "skipped").all():
            unchecked.append(str(op))
    return list(dict.fromkeys([*unchecked, *ops_checked_only_on_a_cpu_path(checks)]))


def ops_checked_only_on_a_cpu_path(checks: "pd.DataFrame") -> list[str]:
    """Ops with a backend that was planned on both devices, and skipped in every row on the GPU."""
    found = []
    for (op, _), rows in checks.groupby(["op", "backend"], sort=False):
        on_gpu = rows[rows["device"] != "cpu"]
        if 0 < len(on_gpu) < len(rows) and (on_gpu["status"] == "skipped").all():
            found.append(str(op))
    return list(dict.fromkeys(found))


def never_launched(checks: "pd.DataFrame") -> str:
    """A sentence on the backends that hold a kernel and passed without launching one. Empty if none did."""
    if "launches" not in checks:
        return ""
    names = [
        f"{op}/{backend}"
        for (op, backend), rows in checks[checks["launches"].notna()].groupby(["op", "backend"], sort=False)
        if backend != REFERENCE and not rows["launches"].sum() and set(rows["status"]) - {"skipped"} == {"ok"}
    ]
    return f"No GPU kernel was launched by {', '.join(names)}, so none was checked." if names else ""
