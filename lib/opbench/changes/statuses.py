"""Which backends broke, vanished or were mended between earlier runs and a later one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opbench.store import environment
from opbench.store.ranking import FAILURES
from opbench.store.runs import Run
from opbench.store.series import KEYS, tuples

KINDS = ("broke", "vanished", "still failing", "fixed")  # most serious first
FINDINGS = KINDS[:2]

_Statuses = dict[tuple[str, ...], str]  # by the table's name and the row's key


@dataclass(frozen=True)
class Change:
    kind: str
    op: str
    backend: str
    count: int  # of rows
    status: str = ""
    reason: str = ""
    case: tuple[str, ...] = ()  # the key of the row that `status` and `reason` are from, after op and backend


def changes(earlier: Sequence[Run], head: Run) -> list[Change]:
    """Against the last of `earlier`. The others fill in rows that it lacks, for when it is incomplete."""
    before: _Statuses = {}
    for run in earlier:
        before |= _statuses(run)
    found = [*_of_rows(before, head, earlier[-1]), *_of_absent_backends(before, head, earlier[-1])]
    return sorted(found, key=lambda change: KINDS.index(change.kind))


def _rows(run: Run, *columns: str) -> Iterator[tuple[tuple[str, ...], tuple[Any, ...]]]:
    for table, key in KEYS.items():
        for row in tuples(getattr(run, table)[[*key, *columns]]):
            yield (table, *row[: len(key)]), row[len(key) :]


def _statuses(run: Run) -> _Statuses:
    return {key: status for key, (status,) in _rows(run, "status")}


def _of_rows(before: _Statuses, head: Run, base: Run) -> Iterator[Change]:
    rows = list(_rows(head, "status", "reason"))
    running = {key[1:3] for key, (status, _) in rows if status != "skipped"}
    running |= set(tuples(head.missing[["op", "backend"]]))  # no verdict yet
    ran = {key[1:3] for key, status in before.items() if status != "skipped"}
    # Under other params a budget falls on other rows, so there only a whole backend can be said to vanish.
    same_params = not any(each.kind == "params" for each in environment.differences(base.meta, head.meta))
    groups = defaultdict(list)
    for key, (status, reason) in rows:
        old, pair = before.get(key), key[1:3]
        if status in FAILURES:
            kind = "still failing" if old in FAILURES else "broke"
        elif status == "ok":
            kind = "fixed" if old in FAILURES else ""
        else:
            is_lost = (pair in ran and pair not in running) or (same_params and old not in (None, "skipped"))
            kind = "vanished" if is_lost else ""
        if kind:
            groups[kind, *pair].append((status, reason, key[3:]))
    for (kind, op, backend), own in groups.items():
        worst = min(own, key=lambda row: FAILURES.index(row[0]) if row[0] in FAILURES else 0)
        yield Change(kind, op, backend, len(own), *worst)


def _of_absent_backends(before: _Statuses, head: Run, base: Run) -> Iterator[Change]:
    """Those with no row at all now. One that the op still has was only not asked for."""
    planned = {
        pair for rows in (head.checks, head.timings, head.missing) for pair in tuples(rows[["op", "backend"]])
    }
    known = planned | set(tuples(head.availability[["op", "backend"]]))
    ops = {op for op, _ in planned}
    counts: dict[tuple[str, ...], int] = defaultdict(int)
    for key, status in before.items():
        if status != "skipped" and key[1:3] not in known:
            counts[key[1:3]] += 1
    for (op, backend), count in counts.items():
        if op in ops:
            yield Change("vanished", op, backend, count, reason="the op no longer has this backend")
        elif head.meta.get("params_file") == base.meta.get("params_file"):
            yield Change("vanished", op, backend, count, reason="the run no longer has this op")
