"""What happened to each row between a base and a head: it broke, vanished, has a new warning, and so on.

These are rows of checks and timings. Only a profile's row has `Cause.DOES_NOT_FIT`, and `moves` judges that
by kernel and architecture: it has broken unless the same kernel did not fit there at the base.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opbench.statuses import FAILURES, OF_THE_OP, Cause, Level
from opbench.store import environment
from opbench.store.journal import Row
from opbench.store.runs import Run
from opbench.store.series import KEYS, tuples
from opbench.validation.grouping import by_cause, findings_in, level_of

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
    WARNED = "warned"  # a new warning
    REFUSED = "refused"  # a new refusal
    STILL_FAILING = "still failing"
    KNOWN = "known"  # a warning or refusal that does not fail, and that the base has too
    FIXED = "fixed"
    UNMEASURED = "unmeasured"  # any other skip
    PASSED = "passed"


_NEW = {Level.FAILURE: Kind.BROKE, Level.WARNING: Kind.WARNED, Level.REFUSAL: Kind.REFUSED}
_SOUND: Row = {"status": "ok", "cause": "", "reason": ""}  # stands for a base row that lacks a finding
_FINDING_COLUMNS = ("kind", "level", "symptom", "also")


@dataclass(frozen=True)
class StatusChange:
    """The rows of one backend that changed in one way, and for one cause."""

    kind: Kind
    op: str
    backend: str
    count: int  # of rows
    status: str = ""
    reason: str = ""
    case: tuple[str, ...] = ()  # the key of the row that `status` and `reason` are from, after op and backend
    level: str = ""

    @property
    def fails(self) -> bool:
        """Whether it fails a comparison. A new warning or refusal does only in a strict run."""
        return self.kind == Kind.VANISHED or (self.kind in _NEW.values() and self.status in FAILURES)


def by_finding(pairs: Sequence[Pair]) -> list[Pair]:
    """A pair for each finding of a head's row, with the base's like finding. Other pairs stay as they are.

    Findings are matched by symptom, and the rest in order. One that is then left over is new.
    """
    split: list[Pair] = []
    for head, base in pairs:
        now, before = findings_in(head), findings_in(base) if base else []
        if not (now and before and before[0].get("symptom")):
            split += [(finding, base) for finding in now or [head]]
            continue
        known, current = {plain_symptom(each): each for each in before}, set(map(plain_symptom, now))
        spare = (each for each in before if plain_symptom(each) not in current)
        split += [(each, known.get(plain_symptom(each)) or next(spare, _SOUND)) for each in now]
    return split


def plain_symptom(finding: Row) -> str:
    """The symptom without its line number, which any edit above it moves."""
    return re.sub(r":\d+", "", finding["symptom"])


def classify(pairs: Sequence[Pair]) -> list[Kind]:
    """The kind of each pair of rows of one table.

    A finding is an old one if the base's row has the same level and, for a failure, the same status. If an
    incidental skip left that row unjudged, any row of the same backend, dtype and variant stands in for it.
    """
    at_base = {(*_group(head), *_state(base)) for head, base in pairs if base}

    def kind(head: Row, base: Row) -> Kind:
        if level := level_of(head):
            is_unjudged = base["status"] == "skipped" and base.get("cause") in _INCIDENTAL
            is_old = _state(base) == _state(head) or (
                is_unjudged and (*_group(head), *_state(head)) in at_base
            )
            if head["status"] not in FAILURES:
                return Kind.KNOWN if is_old else _NEW[Level(level)]
            is_milder = level != Level.FAILURE and level_of(base) == Level.FAILURE
            return Kind.STILL_FAILING if is_old or is_milder else _NEW[Level(level)]
        if head["status"] == "ok":
            return Kind.FIXED if level_of(base) else Kind.PASSED
        had_run = base["status"] != "skipped" and level_of(base) in ("", Level.FAILURE)
        return Kind.VANISHED if had_run and head["cause"] not in _INCIDENTAL else Kind.UNMEASURED

    return [kind(head, base or {"status": "skipped"}) for head, base in pairs]


def _state(row: Row) -> tuple[str, str]:
    """What must be equal for a finding to be the same one. A warning's status depends on `strict`."""
    level = level_of(row)
    return level, row["status"] if level in ("", Level.FAILURE) else ""


def _group(row: Row) -> tuple[str, ...]:
    return row["op"], row["backend"], row["dtype"], row["variant"]


def between_runs(earlier: Sequence[Run], head: Run) -> list[StatusChange]:
    """What changed since the last of `earlier`. The others fill in the rows that it lacks."""
    before = {key: row for run in earlier for key, row in _rows(run).items()}
    ran = [key[1:3] for key, row in before.items() if row["status"] != "skipped" and row["backend"]]
    found = [*_of_rows(before, set(ran), head, earlier[-1]), *_of_absent_backends(ran, head, earlier[-1])]
    return sorted(found, key=lambda change: list(Kind).index(change.kind))


def _rows(run: Run) -> dict[tuple[str, ...], Row]:
    """The run's rows, by their table's name and their key."""
    rows = {}
    for table, key in KEYS.items():
        names = [*key, "status", "cause", "reason", *(_FINDING_COLUMNS if table == "checks" else ())]
        for values in tuples(getattr(run, table)[names]):
            rows[table, *values[: len(key)]] = dict(zip(names, values, strict=True))
    return rows


def _of_rows(before: dict[tuple[str, ...], Row], ran: set, head: Run, base: Run) -> Iterator[StatusChange]:
    rows = _rows(head)
    running = {key[1:3] for key, row in rows.items() if row["status"] != "skipped" or level_of(row)}
    stopped = ran - running - set(tuples(head.missing[["op", "backend"]]))
    failed_ops = {row["op"] for row in rows.values() if row["cause"] in OF_THE_OP}
    stopped = {pair for pair in stopped if pair[0] not in failed_ops}  # the op's failure says it all
    # Other params skip other rows, so there only a whole backend can be said to vanish.
    same_params = not any(each.kind == "params" for each in environment.differences(base.meta, head.meta))
    groups: dict[tuple[Kind, str, str], list[Row]] = defaultdict(list)
    for table in KEYS:
        pairs = by_finding([(row, before.get(key)) for key, row in rows.items() if key[0] == table])
        for (row, _), kind in zip(pairs, classify(pairs), strict=True):
            if (row["op"], row["backend"]) in stopped:
                kind = Kind.VANISHED
            elif kind in (Kind.PASSED, Kind.UNMEASURED, Kind.KNOWN) or (
                kind == Kind.VANISHED and not same_params
            ):
                continue
            groups[kind, row["op"], "" if row["cause"] in OF_THE_OP else row["backend"]].append(row)
    for subject, own in groups.items():
        for cause in _causes(own):
            first = cause[0]
            case = tuple(first[name] for name in KEYS["checks" if "probe" in first else "timings"][2:])
            yield StatusChange(*subject, len(cause), first["status"], first["reason"], case, level_of(first))


def _causes(rows: list[Row]) -> list[list[Row]]:
    """The rows by cause. A failed timing goes with the gravest failed check that has its status."""
    checks = [group.findings for group in by_cause(row for row in rows if "probe" in row)]
    timings = []
    for group in by_cause(row for row in rows if "probe" not in row):
        alike = next((own for own in checks if own[0]["status"] == group.first["status"]), None)
        if alike is None:
            timings.append(group.findings)
        else:
            alike += group.findings
    return [*checks, *timings] or [rows]


def _unloaded_ops(head: Run, base: Run) -> dict[str, str]:
    """The base's ops whose file did not load in `head`, with the reason. There they go by the file's name."""
    file = environment.file_of
    if not (failed := head.meta.get("failed_ops")):
        return {}
    reasons = {file(job): failed[job["op"]]["reason"] for job in head.meta["jobs"] if job.get("unloaded")}
    return {job["op"]: reasons[file(job)] for job in base.meta["jobs"] if job["op"] and file(job) in reasons}


def _of_absent_backends(ran: list[tuple[str, ...]], head: Run, base: Run) -> Iterator[StatusChange]:
    """Backends with no row at all now. One that the op still has was only not asked for."""
    planned = {
        pair for rows in (head.checks, head.timings, head.missing) for pair in tuples(rows[["op", "backend"]])
    }
    known = planned | set(tuples(head.availability[["op", "backend"]]))
    ops = {op for op, _ in planned}
    unloaded = _unloaded_ops(head, base)
    for (op, backend), count in Counter(pair for pair in ran if pair not in known).items():
        if op in unloaded:
            yield StatusChange(Kind.VANISHED, op, backend, count, reason=unloaded[op])
        elif op in ops:
            yield StatusChange(Kind.VANISHED, op, backend, count, reason="the op no longer has this backend")
        elif head.meta.get("params_file") == base.meta.get("params_file"):
            yield StatusChange(Kind.VANISHED, op, backend, count, reason="the run no longer has this op")
