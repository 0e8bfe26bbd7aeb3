"""What a reviewer is told of both sides' rows: `changes.statuses` classifies them, and this words them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from opbench.changes.profile_records import Kind as ProfileKind
from opbench.changes.profile_records import ProfileChange
from opbench.changes.statuses import Kind, Pair, by_finding, classify, plain_symptom
from opbench.dispatch import REFERENCE
from opbench.pr.sharing import OutsideGit
from opbench.pr.sides import Sides
from opbench.profiling.measures import has_details, is_of_gpu
from opbench.profiling.rows import details
from opbench.report.findings import case_in_words
from opbench.report.pr.outcome import (
    ADDED,
    NEW_CAVEAT,
    NEW_FAILURE,
    OLD_CAVEAT,
    OLD_FAILURE,
    PASSED,
    UNMEASURED,
    VANISHED,
    Finding,
)
from opbench.statuses import Cause, Level, Status
from opbench.store.journal import Row
from opbench.text import listed, plural
from opbench.validation import wording
from opbench.validation.grouping import CauseGroup, by_cause, grouped, level_of
from opbench.validation.results import properties

_OLD = (Kind.STILL_FAILING, Kind.KNOWN)
_REJECTED = (Cause.OUTSIDE_DOMAIN, Cause.BROKEN_OP)


def of_sides(sides: Sides, outside: Mapping[str, OutsideGit]) -> Iterator[Finding]:
    """The ops, backends and dtypes that only one side registers, and the ops that no longer load."""
    wanted = sides.config.params["backends"]
    heads = {target.name: target for target in sides.config.targets}
    for op, reason in sides.broken.items():
        doubt = _shares(outside[op].shared) if op in sides.unexcused else ""
        reason = reason if doubt else f"it no longer loads: {reason}"
        yield Finding(NEW_FAILURE, op, "", reason, status="error", unexcused=doubt)
    for op, base in sides.base.items():
        if op in heads:
            gone = [name for name in base.backends if name not in heads[op].backends]
            yield from (Finding(VANISHED, op, name, "it is no longer registered") for name in gone)
            if dropped := [name for name in base.dtypes if name not in heads[op].dtypes]:
                yield Finding(VANISHED, op, "", f"it no longer lists {', '.join(dropped)}")
        elif op not in sides.broken:
            yield Finding(VANISHED, op, "", "the params no longer lead to this op")
    for op, head in heads.items():
        if op not in sides.base:
            reason = "the base has no such op" + (" that loads" if sides.base_problems else "")
            yield Finding(ADDED, op, "", reason)
            continue
        for name in head.backends:
            if name not in sides.base[op].backends and (wanted is None or name in wanted):
                yield Finding(ADDED, op, name, "the base has no such backend")


def of_rows(
    checks: list[Pair], timings: list[Pair], sides: Sides, outside: Mapping[str, OutsideGit] | None = None
) -> list[Finding]:
    """One finding for each cause, new or old. Other rows get one for each backend, kind and cause of skip."""
    causes: list[Finding] = []
    outside = outside or {}
    ran = {head["op"] for head, _ in checks if head["status"] != Status.SKIPPED}
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for verb, whole in (("checked", checks), ("timed", timings)):
        pairs = by_finding(whole)
        kinds = classify(pairs)
        doubts = [_doubt(head, base, outside.get(head["op"])) for head, base in pairs]
        causes += _of_causes([head for head, _ in pairs], kinds, doubts)
        for (head, base), kind, doubt in zip(pairs, kinds, doubts, strict=True):
            if not level_of(head) and (finding := _of_pair(kind, head, base, sides, verb)):
                op = head["op"]
                if doubt and finding.kind == UNMEASURED and _cannot_run(head, op in ran, outside[op]):
                    finding = replace(_finding(NEW_FAILURE, head, head["reason"], "error"), unexcused=doubt)
                cause = (verb, head["cause"], head["status"] == "ok" and base and base.get("cause"))
                group = (finding.op, finding.backend, finding.kind, finding.kind == UNMEASURED and cause)
                groups.setdefault(group, []).append(finding)
    others = [replace(group[0], rows=len(group)) for group in groups.values()]
    failing = {f.subject for f in (*causes, *others) if f.kind == NEW_FAILURE}
    return [*causes, *(f for f in others if f.kind == NEW_FAILURE or f.subject not in failing)]


def _doubt(head: Row, base: Row | None, outside: OutsideGit | None) -> str:
    """Why the base's row cannot excuse a failure of the head's, or "" if it can."""
    if not (base and outside):
        return ""
    if outside.shared:
        return _shares(outside.shared)
    # For want of a file, the base would raise, and not in the words of the side that has it. A timing has no
    # symptom to tell by, so that is left to the checks.
    has_symptoms = base.get("symptom") and head.get("symptom") and base["cause"] != Cause.BROKEN_SOURCE
    is_alike = has_symptoms and plain_symptom(base) == plain_symptom(head)
    if (
        outside.missing
        and "probe" in base
        and base["status"] in (Status.ERROR, Status.SKIPPED)
        and not is_alike
    ):
        return f"the base fails too, but lacks {listed(outside.missing, 3)}: commit it, or give --build"
    return ""


def _shares(files: list[str]) -> str:
    return f"the base fails too, but runs the same {listed(files, 3)}"


def _cannot_run(row: Row, has_op_run: bool, outside: OutsideGit) -> bool:
    """Whether this skip shows broken code: a backend that does not load, or an op that takes no input."""
    if row["cause"] == Cause.UNAVAILABLE:
        return row.get("line") in {Path(name).name for name in (*outside.shared, *outside.missing)}
    is_plain_call = (row["backend"], row.get("probe")) == (REFERENCE, "base")
    return row["cause"] == Cause.BROKEN_SOURCE or (
        is_plain_call and not has_op_run and row["cause"] in _REJECTED
    )


def _of_causes(rows: list[Row], kinds: list[Kind], doubts: list[str]) -> Iterator[Finding]:
    """The new causes, the unexcused and then the old ones. One that has spread to more rows is in several."""
    ages = [
        (False, doubt) if doubt and kind == Kind.STILL_FAILING else (kind in _OLD, "")
        for kind, doubt in zip(kinds, doubts, strict=True)
    ]
    for is_old, doubt in sorted(dict.fromkeys(ages), key=lambda age: (age[0], bool(age[1]))):
        failure, caveat = (OLD_FAILURE, OLD_CAVEAT) if is_old else (NEW_FAILURE, NEW_CAVEAT)
        own = [
            row for row, age in zip(rows, ages, strict=True) if not level_of(row) or age == (is_old, doubt)
        ]
        for group in by_cause(own):
            found = _finding(failure if group.fails else caveat, group.first, _reason(group))
            found = replace(found, rows=len(group.findings), level=group.level.value)
            yield replace(found, remedy=group.first.get("remedy") or "", unexcused=doubt)


def _reason(group: CauseGroup) -> str:
    return wording.refusal(group) if group.level == Level.REFUSAL else group.first["reason"]


def of_properties(checks: list[Row]) -> Iterator[str]:
    """A line for each backend of which it is known whether it is deterministic or batch-invariant."""
    for (op, backend), rows in grouped(checks, itemgetter("op", "backend")).items():
        known = {name.replace("_", "-"): holds for name, holds in properties(rows).items() if holds}
        if known:
            words = (name if holds == "yes" else f"not {name}" for name, holds in known.items())
            yield f"{op} / {backend}: {', '.join(words)}"


def of_profiles(changes: list[ProfileChange]) -> list[Finding]:
    """The changes that fail. As findings, they fail too for an `opbench post` that knows no profiles."""
    return [Finding(NEW_FAILURE, c.op, c.backend, c.about, status=c.kind) for c in changes if c.fails]


def of_known_profiles(changes: list[ProfileChange], outside: Mapping[str, OutsideGit]) -> list[Finding]:
    """The kernels that would fail but for the base, of ops that use a shared file."""
    return [
        Finding(NEW_FAILURE, c.op, c.backend, c.about, status=c.kind, unexcused=_shares(outside[c.op].shared))
        for c in changes
        if c.kind == ProfileKind.KNOWN and outside[c.op].shared
    ]


def profiled(rows: list[Row]) -> str:
    """A sentence on what the profiles cover."""
    if not (made := [row for row in rows if has_details(row) and is_of_gpu(row)]):
        return ""
    directions, dtypes, archs = (
        listed(list(dict.fromkeys(filter(None, (each[column] for each in own)))), 6)
        for column, own in (("direction", made), ("dtype", made), ("arch", details(made, "launches")))
    )
    sampled = " Large launches were sampled." if any(row["sampled"] for row in made) else ""
    scope = "; ".join(filter(None, (dtypes, directions, archs)))
    return f"Profiled: {plural(len(made), 'call')} ({scope}).{sampled}"


def newly_failing(checks: list[Pair], sides: Sides, outside: Mapping[str, OutsideGit]) -> set[str]:
    return {finding.backend for finding in of_rows(checks, [], sides, outside) if finding.kind == NEW_FAILURE}


def _of_pair(kind: Kind, head: Row, base: Row | None, sides: Sides, verb: str) -> Finding | None:
    is_new = not (head["op"] in sides.base and head["backend"] in sides.base[head["op"]].backends)
    if head["status"] == "ok":
        if verb == "checked":
            return _finding(PASSED, head, head["reason"])
        if base and base["status"] != "ok":
            return _finding(UNMEASURED, head, f"not compared: {base['status']} at the base: {base['reason']}")
        return (
            None if base or is_new else _finding(UNMEASURED, head, "not compared: the base has no such case")
        )
    if base and base["status"] == "ok":
        # Both sides share one machine, so it is the change that keeps a backend or the op from running.
        is_unloadable = head["cause"] in (Cause.UNAVAILABLE, Cause.BROKEN_SOURCE)
        if is_unloadable or (head["backend"], head.get("probe")) == (REFERENCE, "base"):
            return _finding(NEW_FAILURE, head, f"it ran at the base, and is now {head['reason']}", "error")
        if kind == Kind.VANISHED:
            return _finding(VANISHED, head, f"it ran at the base, and is now skipped: {head['reason']}")
    if is_new and head["cause"] == Cause.BROKEN_SOURCE:
        return _finding(NEW_FAILURE, head, head["reason"], "error")
    return _finding(UNMEASURED, head, f"not {verb}: {head['reason']}")


def _finding(kind: str, row: Row, reason: str, status: str = "") -> Finding:
    command = (row.get("reproduce") or "").partition("\n")[0]
    status = status or row["status"]
    return Finding(kind, row["op"], row["backend"], reason, status, 1, case_in_words(row), command)
