"""What happened to each row between a base and a head: it broke, vanished, still fails or was mended."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opbench.statuses import FAILURES, Cause
from opbench.store import environment
from opbench.store.journal import Row
from opbench.store.runs import Run
from opbench.store.series import KEYS, tuples

Pair = tuple[Row, Row | None]  # a row of the head, and the base's row of the same key if it has one

# Skips that depend on the machine, the moment or another row. They say nothing of this row's code.
_INCIDENTAL = (
    Cause.OVER_BUDGET,
    Cause.OUT_OF_MEMORY,
    Cause.DISK_FULL,
    Cause.TERMINATED,
    Cause.MISSING_FEATURE,
    Cause.AFTER_FAILURE,
    Cause.FAILED_VALIDATION,
    Cause.INPUTS_DIFFER,
)


class Kind(StrEnum):
    """How a row changed between base and head, the most serious first."""

    BROKE = "broke"
    VANISHED = "vanished"  # it ran at the base, and is now skipped because of its code
    STILL_FAILING = "still failing"
    FIXED = "fixed"
    UNMEASURED = "unmeasured"  # any other skip
    PASSED = "passed"


FINDINGS = (Kind.BROKE, Kind.VANISHED)


@dataclass(frozen=True)
class StatusChange:
    """The rows of one backend that changed in one way."""

    kind: Kind
    op: str
    backend: str
    count: int  # of rows
    status: str = ""
    reason: str = ""
    case: tuple[str, ...] = ()  # the key of the row that `status` and `reason` are from, after op and backend


def classify(pairs: Sequence[Pair]) -> list[Kind]:
    """The kind of each pair of rows of one table.

    A failure is an old one if the base's row has the same status. Where an incidental skip left that row
    unjudged, any row of the same backend, dtype and variant stands in for it.
    """
    at_base = {(*_group(head), base["status"]) for head, base in pairs if base}

    def kind(head: Row, base: Row) -> Kind:
        if head["status"] in FAILURES:
            is_unjudged = base["status"] == "skipped" and base.get("cause") in _INCIDENTAL
            is_old = (*_group(head), head["status"]) in at_base and is_unjudged
            return Kind.STILL_FAILING if is_old or base["status"] == head["status"] else Kind.BROKE
        if head["status"] == "ok":
            return Kind.FIXED if base["status"] in FAILURES else Kind.PASSED
        is_lost = base["status"] != "skipped" and head["cause"] not in _INCIDENTAL
        return Kind.VANISHED if is_lost else Kind.UNMEASURED

    return [kind(head, base or {"status": "skipped"}) for head, base in pairs]


def _group(row: Row) -> tuple[str, ...]:
    return row["op"], row["backend"], row["dtype"], row["variant"]


def between_runs(earlier: Sequence[Run], head: Run) -> list[StatusChange]:
    """What changed since the last of `earlier`. The others fill in the rows that it lacks."""
    before = {key: row for run in earlier for key, row in _rows(run).items()}
    ran = [key[1:3] for key, row in before.items() if row["status"] != "skipped"]
    found = [*_of_rows(before, set(ran), head, earlier[-1]), *_of_absent_backends(ran, head, earlier[-1])]
    return sorted(found, key=lambda change: list(Kind).index(change.kind))


def _rows(run: Run) -> dict[tuple[str, ...], Row]:
    """The run's rows, by their table's name and their key."""
    rows = {}
    for table, key in KEYS.items():
        names = [*key, "status", "cause", "reason"]
        for values in tuples(getattr(run, table)[names]):
            rows[table, *values[: len(key)]] = dict(zip(names, values, strict=True))
    return rows


def _of_rows(before: dict[tuple[str, ...], Row], ran: set, head: Run, base: Run) -> Iterator[StatusChange]:
    rows = _rows(head)
    running = {key[1:3] for key, row in rows.items() if row["status"] != "skipped"}
    stopped = ran - running - set(tuples(head.missing[["op", "backend"]]))
    # Other params skip other rows, so there only a whole backend can be said to vanish.
    same_params = not any(each.kind == "params" for each in environment.differences(base.meta, head.meta))
    groups: dict[tuple[Kind, str, str], list] = defaultdict(list)
    for table in KEYS:
        keys = [key for key in rows if key[0] == table]
        for key, kind in zip(keys, classify([(rows[key], before.get(key)) for key in keys]), strict=True):
            if key[1:3] in stopped:
                kind = Kind.VANISHED
            elif kind in (Kind.PASSED, Kind.UNMEASURED) or (kind == Kind.VANISHED and not same_params):
                continue
            groups[kind, key[1], key[2]].append((rows[key]["status"], rows[key]["reason"], key[3:]))
    for subject, own in groups.items():
        worst = min(own, key=lambda row: FAILURES.index(row[0]) if row[0] in FAILURES else 0)
        yield StatusChange(*subject, len(own), *worst)


def _of_absent_backends(ran: list[tuple[str, ...]], head: Run, base: Run) -> Iterator[StatusChange]:
    """Backends with no row at all now. One that the op still has was only not asked for."""
    planned = {
        pair for rows in (head.checks, head.timings, head.missing) for pair in tuples(rows[["op", "backend"]])
    }
    known = planned | set(tuples(head.availability[["op", "backend"]]))
    ops = {op for op, _ in planned}
    for (op, backend), count in Counter(pair for pair in ran if pair not in known).items():
        if op in ops:
            yield StatusChange(Kind.VANISHED, op, backend, count, reason="the op no longer has this backend")
        elif head.meta.get("params_file") == base.meta.get("params_file"):
            yield StatusChange(Kind.VANISHED, op, backend, count, reason="the run no longer has this op")
