"""Group failures, warnings and refusals by cause. Every summary, report and comment uses these groups."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from opbench.dispatch import REFERENCE
from opbench.statuses import FAILURES, OF_THE_OP, Cause, Level, Status
from opbench.targets.cases import parse_shape
from opbench.text import listed
from opbench.validation.shapes import stressed

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
Shape = dict[str, int]

_FAMILIES = ("shape", "layout", "upstream")  # their probes vary one thing, so one cause shows in several
_RAISED = (Cause.EXCEPTION, Cause.REFUSED, Cause.KERNEL_FAULT, Cause.BROKEN_SOURCE)
_CONTRACTS = (Cause.MUTATES_INPUT, Cause.CHANGES_STATE, Cause.KEEPS_MEMORY, Cause.REPLACES_CLOCK)
_CONTRACT_KINDS = ("aliasing", "metadata")
_NO_EVIDENCE = {"where": "", "artifact": "", "shrunk_shape": "", "margin": None}
_MOST_SIZES = 12
# Only for quoting: no column says which of the two it was.
DEATH_IN_WORDS = re.compile("(the input factory|the reference) (hung|ran out of memory|crashed)")


@dataclass(frozen=True)
class CauseGroup:
    """The findings of one backend that have one cause. The first stands for them all."""

    findings: list[Row]
    refused_shapes: list[Shape] = field(default_factory=list)  # each cut down to the sizes at fault

    @property
    def first(self) -> Row:
        return self.findings[0]

    @property
    def level(self) -> Level:
        return Level(self.first["level"])

    @property
    def fails(self) -> bool:
        return any(finding["status"] in FAILURES for finding in self.findings)

    @property
    def refused_probes(self) -> list[str]:
        """The probes whose input was refused for something other than its shape."""
        return [probe for probe in self.distinct("probe") if not probe.startswith("shape.")]

    def distinct(self, column: str) -> list[str]:
        return list(dict.fromkeys(finding[column] for finding in self.findings))

    def refused(self) -> str:
        """What a refusal turned away, as "cols=0, 1, 3; layout.transposed"."""
        sizes: dict[str, list[str]] = {}
        several = []
        for shape in self.refused_shapes:
            if len(shape) == 1:
                ((name, size),) = shape.items()
                sizes.setdefault(name, []).append(str(size))
            else:
                several.append(" ".join(f"{name}={size}" for name, size in shape.items()))
        parts = [f"{name}={listed(values, _MOST_SIZES)}" for name, values in sizes.items()]
        parts += [listed(several, 3), listed(self.refused_probes, 6)]
        return "; ".join(filter(None, parts))


def records(frame: "pd.DataFrame") -> list[Row]:
    """The frame's rows, with None for what is missing. Several times as fast as `to_dict`."""
    values = frame.to_numpy(object, na_value=None).tolist()
    names = list(frame.columns)
    return [dict(zip(names, row, strict=True)) for row in values]


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> dict[Any, list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def is_skip(row: Row) -> bool:
    """Whether the row was skipped with no finding. A warning or a refusal has that status too."""
    return row["status"] == Status.SKIPPED and not level_of(row)


def level_of(row: Mapping[str, Any]) -> str:
    """The row's level, or "". A timing has no such column, and all its findings are failures."""
    return _text(row, "level") or (Level.FAILURE.value if row["status"] in FAILURES else "")


def blame(row: Mapping[str, Any]) -> str:
    """For a cause of the op's own, what failed and how, with {} for the op: "the reference of {} hung"."""
    if row["cause"] == Cause.LOAD_FAILURE:
        return "{} did not load"
    if row["cause"] == Cause.BROKEN_OP:
        return "the input factory or a declaration of {} is broken"
    said = DEATH_IN_WORDS.search(row["reason"])
    return f"{said[1]} of {{}} {said[2]}" if said else "the reference of {} crashed"


def entries(row: Mapping[str, Any], column: str) -> list[Row]:
    """The JSON list in `also` or `left_out`."""
    return json.loads(_text(row, column) or "[]")


def findings_in(row: Row) -> list[Row]:
    """A copy of `row` for its own finding and each in `also`. The op's own are the reference's there."""
    if not (level := level_of(row)):
        return []
    own = row | {"level": level, "also": ""}
    if row.get("cause") in OF_THE_OP and row["backend"]:
        own["backend"] = REFERENCE
    is_strict = level != Level.FAILURE and row["status"] in FAILURES
    further = []
    for entry in entries(row, "also"):
        failing = Status.ERROR if entry["cause"] in _RAISED else Status.WRONG
        status = failing if is_strict or entry["level"] == Level.FAILURE else Status.SKIPPED
        further.append(own | _NO_EVIDENCE | entry | {"status": status.value})
    return [own, *further]


def by_cause(rows: Iterable[Row]) -> list[CauseGroup]:
    """The findings of check or timing rows, grouped by cause, the gravest first."""
    rows = list(rows)
    findings = [finding for row in rows for finding in findings_in(row)]
    findings.sort(key=lambda finding: finding.get("probe") != "base")
    on_base = {_case_and_symptom(each): each for each in findings if each.get("probe") == "base"}
    groups = grouped(findings, lambda each: _cause_key(on_base.get(_case_and_symptom(each), each)))
    backend = itemgetter("op", "backend")
    of_backend = grouped(rows, backend)
    found = [
        CauseGroup(own, _refused_shapes(own, of_backend[backend(own[0])]))
        if own[0]["level"] == Level.REFUSAL
        else CauseGroup(own)
        for alike in groups.values()
        for own in _by_dimension(alike, of_backend.get(backend(alike[0]), []))
    ]
    return sorted(found, key=lambda group: _gravity(group.first))


def _by_dimension(findings: list[Row], rows: list[Row]) -> list[list[Row]]:
    """Split wrong results on shapes by the dimension that they try, unless they shrink to one shape."""
    first = findings[0]
    usual = next((parse_shape(row["shape"]) for row in rows if row.get("probe") == "base"), None)
    if not (usual and _text(first, "probe").startswith("shape.") and first["cause"] == Cause.WRONG_RESULT):
        return [findings]
    by_dimension = grouped(findings, lambda each: stressed(parse_shape(each["shape"]), usual))
    several = by_dimension.pop("", [])
    by_shrunk_shape: dict[str, list[Row]] = {}
    for own in by_dimension.values():
        by_shrunk_shape.setdefault(_text(own[0], "shrunk_shape"), []).extend(own)
    split = list(by_shrunk_shape.values()) or [[]]
    return [split[0] + several, *split[1:]]


def _cause_key(finding: Row) -> tuple[str, ...]:
    """What the findings of one cause share. An exception or a mutation is the same under any probe."""
    probe = _text(finding, "probe")
    family = probe.partition(".")[0] if probe.startswith(_FAMILIES) else probe
    place = "" if finding["cause"] in (*_RAISED, *OF_THE_OP, Cause.MUTATES_INPUT) else family
    return finding["op"], finding["backend"], finding["level"], _symptom(finding), place


def _case_and_symptom(finding: Row) -> tuple[str, ...]:
    return finding["op"], finding["backend"], finding["dtype"], finding["variant"], _symptom(finding)


def _symptom(finding: Row) -> str:
    """The row's symptom. Timings and older runs have none: there the kind or the message stands in."""
    if symptom := _text(finding, "symptom"):
        return symptom
    if finding["status"] == Status.WRONG:
        return _text(finding, "kind") or finding["cause"]
    return re.sub(r"^.*\bit raises |\d+", "", finding["reason"].partition("\n")[0])


def _gravity(finding: Row) -> tuple[int, int]:
    """By level; then wrong results and kernel faults, crashes, hangs, exceptions and broken contracts."""
    cause, status = finding["cause"], finding["status"]
    if cause in _CONTRACTS or finding.get("kind") in _CONTRACT_KINDS:
        rank = len(FAILURES)
    elif cause in (Cause.WRONG_RESULT, Cause.KERNEL_FAULT):
        rank = 0
    else:
        rank = FAILURES.index(status if status in FAILURES else Status.ERROR)
    return list(Level).index(finding["level"]), rank


def _refused_shapes(refusals: list[Row], rows: list[Row]) -> list[Shape]:
    """The refused shapes, each without the sizes that the backend took in another of its `rows`."""
    taken = {
        size
        for row in rows
        if row["status"] in (Status.OK, Status.WRONG)
        for size in parse_shape(row["shape"]).items()
    }
    shapes = [parse_shape(each["shape"]) for each in refusals if each["probe"].startswith("shape.")]
    untaken = [dict(size for size in shape.items() if size not in taken) or shape for shape in shapes]
    alone = {name for sizes in untaken if len(sizes) == 1 for name in sizes}
    blamed = [
        tuple(size for size in sizes.items() if size[0] in alone) or tuple(sizes.items()) for sizes in untaken
    ]
    return [dict(sizes) for sizes in sorted(set(blamed))]


def _text(row: Mapping[str, Any], column: str) -> str:
    """The column's text. A row may lack the column, or hold NaN there."""
    value = row.get(column)
    return value if isinstance(value, str) else ""
