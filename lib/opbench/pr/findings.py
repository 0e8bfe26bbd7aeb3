"""From both sides' rows to what a reviewer is told: what broke, what went, and what was not measured."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opbench.dispatch import REFERENCE
from opbench.pr.checking import Checked
from opbench.pr.sides import Sides
from opbench.report.findings import case_in_words
from opbench.report.pr.outcome import ADDED, NEW_FAILURE, OLD_FAILURE, PASSED, UNMEASURED, VANISHED, Finding
from opbench.store.journal import Row
from opbench.targets.cases import FAILURES

_UNAVAILABLE = "unavailable"  # how the reason begins when a backend does not import or build
_BROKEN_SOURCE = re.compile(r"unavailable: (SyntaxError|NameError|.*did not compile)")  # on any machine


def of_sides(sides: Sides) -> Iterator[Finding]:
    """What the lists of ops and backends show by themselves."""
    wanted = sides.suite.params["backends"]
    heads = {target.name: target for target in sides.suite.targets}
    for op, reason in sides.broken.items():
        yield Finding(NEW_FAILURE, op, "", f"it no longer loads: {reason}", status="error")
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


def of_rows(checks: list[Checked], timings: list[Checked], sides: Sides) -> list[Finding]:
    """One finding for each backend and kind, and for each reason that rows were not measured."""
    failing_at_base = {
        (*_family(head), base["status"]) for head, base in checks if base and base["status"] in FAILURES
    }
    found = [finding for head, base in checks if (finding := _of_check(head, base, failing_at_base, sides))]
    found += [finding for head, base in timings if (finding := _of_timing(head, base, sides))]
    # Rows are skipped after a crash, which says nothing more.
    failing = {(f.op, f.backend) for f in found if f.kind == NEW_FAILURE}
    return _merged(f for f in found if f.kind == NEW_FAILURE or (f.op, f.backend) not in failing)


def newly_failing(checks: list[Checked], sides: Sides) -> set[str]:
    return {finding.backend for finding in of_rows(checks, [], sides) if finding.kind == NEW_FAILURE}


def _of_check(
    head: Row, base: Row | None, failing_at_base: set[tuple[str, ...]], sides: Sides
) -> Finding | None:
    if head["status"] == "ok":
        return _finding(PASSED, head)
    if head["status"] in FAILURES:
        # Only a failure of the same kind excuses. After a crash or a hang, later probes are skipped.
        excused = base and base["status"] != "ok" and (*_family(head), head["status"]) in failing_at_base
        return _finding(OLD_FAILURE if excused else NEW_FAILURE, head)
    if base and base["status"] == "ok":
        return _lost(head)
    if not _base_has(head, sides) and _BROKEN_SOURCE.match(head["reason"]):
        return replace(_finding(NEW_FAILURE, head), status="error")
    return _finding(UNMEASURED, head, f"not checked: {head['reason']}")


def _of_timing(head: Row, base: Row | None, sides: Sides) -> Finding | None:
    if head["status"] in FAILURES:
        return _finding(OLD_FAILURE if base and base["status"] == head["status"] else NEW_FAILURE, head)
    if head["status"] == "skipped":
        was_timed = base and base["status"] == "ok"
        return _lost(head) if was_timed else _finding(UNMEASURED, head, f"not timed: {head['reason']}")
    if base is None:
        known = _base_has(head, sides)
        return _finding(UNMEASURED, head, "not compared: the base has no such case") if known else None
    if base["status"] != "ok":
        return _finding(UNMEASURED, head, f"not compared: {base['status']} at the base: {base['reason']}")
    return None


def _base_has(head: Row, sides: Sides) -> bool:
    return head["op"] in sides.base and head["backend"] in sides.base[head["op"]].backends


def _lost(head: Row) -> Finding:
    """A row that ran at the base, and is now skipped."""
    cannot_be_checked = (head["backend"], head.get("probe")) == (REFERENCE, "base")
    if cannot_be_checked or head["reason"].startswith(_UNAVAILABLE):
        return replace(
            _finding(NEW_FAILURE, head, f"it ran at the base, and is now {head['reason']}"), status="error"
        )
    if "memory" in head["reason"].partition(":")[0]:  # that depends on the moment, and not on the change
        return _finding(UNMEASURED, head)
    return _finding(VANISHED, head, f"it ran at the base, and is now skipped: {head['reason']}")


def _family(row: Row) -> tuple[str, ...]:
    return row["op"], row["backend"], row["dtype"], row["variant"]


def _finding(kind: str, row: Row, reason: str | None = None) -> Finding:
    command = (row.get("reproduce") or "").partition("\n")[0]
    reason = row.get("reason") or "" if reason is None else reason
    return Finding(kind, row["op"], row["backend"], reason, row["status"], 1, case_in_words(row), command)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        # Reasons that differ only in their particulars, such as sizes, are one.
        cause = finding.reason.split(": ")[:2] if finding.kind == UNMEASURED else []
        groups.setdefault((finding.kind, finding.op, finding.backend, *cause), []).append(finding)
    return [replace(group[0], rows=len(group)) for group in groups.values()]
