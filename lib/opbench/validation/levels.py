"""How grave a fault is, what tells it from other faults, and the declaration that would settle it."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from opbench.errors import shorten
from opbench.statuses import Cause, Level
from opbench.targets.error_locations import is_compile_error, line_of
from opbench.targets.target import Target
from opbench.validation import memory
from opbench.validation.guards import is_guard
from opbench.validation.plan import BEYOND_THE_FACTORY, PlannedCheck, matches
from opbench.validation.probes.inputs import LOST_DIGITS
from opbench.validation.rule import Fault
from opbench.validation.trial import FORWARD_ONLY_REMEDY, REUSES_BUFFERS

# The factory's own input, the user's shapes, and whatever autograd itself sends to a backward.
_NEVER_REFUSED = ("base", "shape.given", "gradient", "upstream", "contract", "vmap")
# Here a library call that rejects an operand serves as the backend's guard.
_LOUDLY_REFUSED = ("argument.broadcast", "argument.dtype", "argument.index")
_CAUSES_OF_KINDS = {
    "mutation": Cause.MUTATES_INPUT,
    "global state": Cause.CHANGES_STATE,
    "kept memory": Cause.KEEPS_MEMORY,
}


class Finding(NamedTuple):
    """A fault as a row shows it. The fields are columns."""

    level: str
    kind: str
    cause: str
    symptom: str
    line: str
    reason: str
    remedy: str


def level_for(planned: PlannedCheck, cause: Cause) -> Level:
    """The level of any finding but a refusal. On a size of 0 that is no batch, only silence is a failure."""
    if cause == Cause.REFERENCE_CRASH:
        return Level.FAILURE
    is_loud = cause in (Cause.CRASH, Cause.KERNEL_FAULT)
    is_beyond = matches(planned.probe, BEYOND_THE_FACTORY) or (is_loud and _has_an_empty_width(planned))
    return Level.WARNING if is_beyond else Level.FAILURE


def _has_an_empty_width(planned: PlannedCheck) -> bool:
    first, *others = planned.case.shape.values() or [1]
    return first != 0 and 0 in others and not matches(planned.probe, _NEVER_REFUSED)


def findings_of(
    faults: Iterable[Fault], planned: PlannedCheck, target: Target, on_base: Collection[str] = ()
) -> list[tuple[Finding, Fault]]:
    """One for each symptom, the gravest first. A symptom that is `on_base` too is a failure anywhere."""
    found: dict[str, tuple[Finding, Fault]] = {}
    for fault in faults:
        symptom, cause = symptom_of(fault), _cause(fault)
        level = Level.WARNING if fault.kind == LOST_DIGITS else level_for(planned, cause)
        if symptom in on_base:
            level = Level.FAILURE
        elif cause in (Cause.EXCEPTION, Cause.BROKEN_SOURCE) and _is_refusal(fault, planned, target):
            level, cause = Level.REFUSAL, Cause.REFUSED
        line = line_of(fault.__cause__) if fault.__cause__ else ""
        remedy = fault.remedy or remedy_for(level, planned.probe)
        finding = Finding(level.value, fault.kind, cause.value, symptom, line, shorten(fault.reason), remedy)
        found.setdefault(symptom, (finding, fault))
    return sorted(found.values(), key=lambda pair: _gravity(pair[0]))


def _gravity(finding: Finding) -> tuple[int, bool]:
    """Within a level, what was found first may explain the rest, unless it is only a reused buffer."""
    return list(Level).index(Level(finding.level)), finding.remedy == REUSES_BUFFERS


def symptom_of(fault: Fault) -> str:
    """What stays the same wherever one cause shows, and while its shape shrinks."""
    if (error := fault.__cause__) is None:
        return f"{fault.kind}: {fault.subject}" if fault.subject else fault.kind
    line = line_of(error)
    return f"{type(error).__name__} at {line}" if line else type(error).__name__


def _cause(fault: Fault) -> Cause:
    if fault.__cause__ is None:
        return _CAUSES_OF_KINDS.get(fault.kind, Cause.WRONG_RESULT)
    cause = memory.cause_of(fault.__cause__)
    is_rejected = cause == Cause.EXCEPTION and is_compile_error(fault.__cause__)
    return Cause.BROKEN_SOURCE if is_rejected else cause


def _is_refusal(fault: Fault, planned: PlannedCheck, target: Target) -> bool:
    """Whether the backend may raise this exception on this input."""
    probe, shape = planned.probe, dict(planned.case.shape)
    if fault.remedy == FORWARD_ONLY_REMEDY:
        return True
    if matches(probe, _LOUDLY_REFUSED) and type(fault.__cause__) in (RuntimeError, IndexError, ValueError):
        return not fault.in_backward
    if matches(probe, BEYOND_THE_FACTORY):
        return is_guard(fault.__cause__)
    if matches(probe, _NEVER_REFUSED):
        return False
    is_kernelbench = target.small_shape is not None
    if is_kernelbench and shape not in (target.probed_shape, target.dimensions):
        return True
    is_empty_batch = next(iter(shape.values()), 1) == 0
    return _has_an_empty_width(planned) or (is_guard(fault.__cause__) and not is_empty_batch)


def remedy_for(level: Level, probe: str) -> str:
    if level == Level.REFUSAL or (level == Level.WARNING and probe == "shape.empty"):
        return "a checker that declines these inputs"
    return f'deviations={{"{probe}": "why"}}' if level == Level.WARNING else ""
