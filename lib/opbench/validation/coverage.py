"""What a frame of checks did not reach, as rows and as a sentence for the headline."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from opbench.dispatch import REFERENCE
from opbench.statuses import Cause, Level
from opbench.targets.cases import label, parse_shape
from opbench.text import listed, plural
from opbench.validation.grouping import Row, entries, findings_in, level_of

if TYPE_CHECKING:
    import pandas as pd

_BUDGET = re.compile(r"over the (\w+ )?budget")
_TOO_COSTLY = (Cause.OVER_BUDGET, Cause.OUT_OF_MEMORY)
_NOT_HERE = (Cause.UNAVAILABLE, Cause.OTHER_DEVICE)  # the table of backends says so
_AGAINST_ITSELF = "the reference was only compared with itself"


def unchecked_ops(checks: "pd.DataFrame") -> list[str]:
    """Ops of which nothing was checked. The reference and empty shapes count only if asked for alone."""
    unchecked = []
    for op, rows in checks.groupby("op", sort=False):
        for column, weak in (("backend", REFERENCE), ("probe", "shape.empty")):
            rows = rows if (rows[column] == weak).all() else rows[rows[column] != weak]
        if ((rows["status"] == "skipped") | _against_itself(rows)).all():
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


def why_unchecked(checks: "pd.DataFrame", op: str) -> str:
    """Why `op` is among `unchecked_ops`, as a clause."""
    rows = checks[checks["op"] == op]
    if _against_itself(rows).all():
        if (rows["backend"] == REFERENCE).all():
            return f"nothing was checked of {op}, which has no backend but its reference"
        return f"nothing was checked of {op}, whose candidate is the reference itself"
    if op in ops_checked_only_on_a_cpu_path(rows):
        return f"nothing ran on the GPU for {op}"
    own = rows[rows["backend"] != REFERENCE].to_dict("records")
    if any(row["status"] == "ok" or level_of(row) for row in own):
        return f"nothing passed for {op} on an input that has elements"
    return f"nothing ran for {op}"


def _against_itself(checks: "pd.DataFrame") -> "pd.Series":
    return checks.reindex(columns=["against_itself"])["against_itself"].astype("boolean").fillna(False)


def unchecked_rows(checks: "pd.DataFrame") -> list[Row]:
    """What never ran: skips, refusals and left-out parts of probes, each with its `cause` and `reason`."""
    found = []
    for row in checks.to_dict("records"):
        found += [finding for finding in findings_in(row) if finding["level"] == Level.REFUSAL]
        is_skip = row["status"] == "skipped" and not level_of(row)
        if is_skip or row["cause"] == Cause.REFERENCE_CRASH:
            found.append(row)
        else:
            found += [row | part for part in entries(row, "left_out")]
    for _, rows in checks.groupby("op", sort=False):
        if _against_itself(rows).all():
            found.append(
                rows.iloc[0].to_dict() | {"cause": Cause.AGAINST_ITSELF.value, "reason": _AGAINST_ITSELF}
            )
    no_launch = {"cause": Cause.NO_LAUNCH.value, "reason": "no GPU kernel was launched"}
    found += [row | no_launch for row in _never_launched(checks)]
    return [row for row in found if row["cause"] != Cause.NOT_APPLICABLE]


def _never_launched(checks: "pd.DataFrame") -> Iterator[Row]:
    """A row of each backend that holds a kernel and passed without launching one."""
    if "launches" in checks:
        for (_, backend), rows in checks[checks["launches"].notna()].groupby(["op", "backend"], sort=False):
            passed = set(rows["status"]) - {"skipped"} == {"ok"}
            if backend != REFERENCE and passed and not rows["launches"].sum():
                yield rows.iloc[0].to_dict()


def gaps(checks: "pd.DataFrame") -> str:
    """The headline's sentences on what was not checked. Empty if nothing that matters was left out."""
    unchecked = [
        row
        for row in unchecked_rows(checks)
        if row["backend"] != REFERENCE or row["cause"] == Cause.REFERENCE_CRASH
    ]
    ran = checks[checks["status"] != "skipped"]
    backends = dict.fromkeys(zip(checks["op"], checks["backend"], strict=True))
    is_lone = sum(backend != REFERENCE for _, backend in backends) <= 1

    def whose(rows: list[Row]) -> str:
        return "" if is_lone else f" of {_names(rows, checks['op'].nunique() > 1)}"

    clauses = list(_clauses(unchecked, ran, whose))
    sentences = [f"Not checked: {'; '.join(clauses)}."] if clauses else []
    if idle := [row for row in unchecked if row["cause"] == Cause.NO_LAUNCH]:
        sentences.insert(0, f"No GPU kernel was launched by {_names(idle, True)}, so none was checked.")
    if {backend for _, backend in backends} == {REFERENCE} and not _against_itself(checks).any():
        sentences.insert(0, "Only the reference was asked for, so no kernel was checked.")
    return " ".join(sentences)


def _clauses(unchecked: list[Row], ran: "pd.DataFrame", whose: Callable[[list[Row]], str]) -> Iterator[str]:
    running = set(zip(ran["op"], ran["backend"], strict=True))
    running_dtypes = set(zip(ran["op"], ran["backend"], ran["dtype"], strict=True))
    busy_ops = {op for op, backend in running if backend != REFERENCE}
    usual = {row["op"]: parse_shape(row["shape"]) for row in ran[ran["probe"] == "base"].to_dict("records")}
    crashed, stopped, dtypes, given, parts, dropped = (list[Row]() for _ in range(6))
    for row in unchecked:
        is_skip, subject = row["status"] == "skipped" and not level_of(row), (row["op"], row["backend"])
        if row["cause"] == Cause.REFERENCE_CRASH:
            crashed.append(row)
        elif subject not in running:
            stopped += [row] if row["op"] in busy_ops and row["cause"] not in _NOT_HERE else []
        elif not is_skip:
            parts += [row] if row["cause"] == Cause.OVER_BUDGET else []
        elif (*subject, row["dtype"]) not in running_dtypes:
            dtypes.append(row)
        elif row["probe"] in ("base", "shape.given"):
            given.append(row)
        elif row["cause"] in _TOO_COSTLY and row["probe"].startswith("shape."):
            dropped.append(row)
    if crashed:
        yield f"{_shapes(crashed, usual)}, where the reference crashed"
    if stopped:
        yield f"all of {_names(stopped, ran['op'].nunique() > 1)} ({_why(stopped[0])})"
    if dtypes:
        yield f"{listed(_distinct(row['dtype'] for row in dtypes), 3)}{whose(dtypes)} ({_why(dtypes[0])})"
    for why, rows in _grouped(given, _why).items():
        shapes = _distinct(row["shape"] for row in rows)
        noun = "shape" if len(shapes) == 1 else "shapes"
        yield f"the given {noun} {listed(shapes, 2)}{whose(rows)} ({why})"
    for rows in _grouped(parts, _why).values():
        what = rows[0]["reason"].partition(": ")[2].removesuffix(" were left out") or "a part of a probe"
        yield f"{what}{whose(rows)} in {plural(len(rows), 'row')} ({_why(rows[0])})"
    for why, rows in _grouped(dropped, _why).items():
        yield f"{_shapes(rows, usual)}{whose(rows)} ({why})"


def _why(row: Row) -> str:
    """The cause in words. Only the reason has a budget's name."""
    budget = row["cause"] == Cause.OVER_BUDGET and _BUDGET.search(row["reason"])
    words = {Cause.OUTSIDE_DOMAIN: "outside the domain", Cause.OUT_OF_MEMORY: "too large for memory"}
    return budget[0] if budget else words.get(row["cause"], row["cause"].replace("_", " "))


def _shapes(rows: list[Row], usual: dict[str, dict[str, int]]) -> str:
    """How many shapes these rows have, and the smallest size among them that is above its `usual` one."""
    shapes = {(row["op"], row["shape"]): parse_shape(row["shape"]) for row in rows}
    if len(shapes) == 1:
        return f"the shape {rows[0]['shape']}"
    grown = [
        {name: size for name, size in shape.items() if size > usual.get(op, {}).get(name, 0)}
        for (op, _), shape in shapes.items()
    ]
    smallest = min(filter(None, grown), key=lambda sizes: (len(sizes), max(sizes.values())), default=None)
    return plural(len(shapes), "shape") + (f" from {label(smallest)} up" if smallest else "")


def _names(rows: list[Row], with_op: bool) -> str:
    return listed(
        _distinct(f"{row['op']}/{row['backend']}" if with_op else row["backend"] for row in rows), 2
    )


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _grouped(rows: list[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups
