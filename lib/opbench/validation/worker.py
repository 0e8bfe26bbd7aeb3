"""The worker's side of a check: run one backend's planned checks, and turn each outcome into a row."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opbench.dispatch.devices import has_card
from opbench.errors import shorten
from opbench.machine.allocator import steady_allocator
from opbench.statuses import Cause, Level
from opbench.targets.cases import Case, label
from opbench.targets.error_locations import is_compile_error
from opbench.targets.gpu_code import Sign
from opbench.targets.target import Target
from opbench.validation import contract, evidence
from opbench.validation.levels import Finding, findings_of
from opbench.validation.plan import BEYOND_THE_FACTORY, CheckOptions, PlannedCheck, Skip, matches
from opbench.validation.probe_runner import ProbeResult, ProbeRunner, Row
from opbench.validation.probes import PROBES
from opbench.validation.probes.inputs import plain
from opbench.validation.rule import Fault
from opbench.validation.trial import device_is_usable

MAY_RETRY = "may_retry"  # no column: it tells the caller that larger budgets may let this check run


def is_always_emulated(devices: tuple[str, ...] | None, case: Case) -> bool:
    """Whether all rows of a backend that serves `devices` are emulated, whatever it launches."""
    return case.virtual or (devices == ("cuda",) and not has_card())


def run_probes(
    target: Target, checks: Sequence[PlannedCheck], options: CheckOptions
) -> Iterator[tuple[Row, bool]]:
    """Yields (row, is final). A failure is also sent before shrinking, which may kill the process."""
    with steady_allocator():  # page faults would take a sixth of the time
        yield from _run_each(ProbeRunner(target, checks[0].backend, checks[0].case.device, options), checks)


def _run_each(runner: ProbeRunner, checks: Sequence[PlannedCheck]) -> Iterator[tuple[Row, bool]]:
    unbuilt: dict[tuple[str, str], Skip] = {}  # each further try would fail alike, some after a compile
    on_base: dict[tuple[str, str], list[Finding]] = {}
    leading: set[str] = set()
    for planned in checks:
        group = planned.case.dtype, label(planned.case.variant)
        known = on_base.get(group, [])
        skip = runner.unavailable or unbuilt.get(group) or _after_wrong_base(planned, known)
        if skip := skip or runner.budget.skip(planned, planned.case):
            kind = "unavailable" if runner.unavailable else ""
            yield skip.row() | {"kind": kind, MAY_RETRY: skip.may_retry}, True
            continue
        outcome = runner.run(planned.probe, planned.case, each_config=True, is_retry=planned.is_retry)
        if planned.probe == "base" and (skip := runner.missing_dtype(outcome)):
            unbuilt[group] = skip
            yield skip.row(), True
            continue
        found = findings_of(outcome.faults, planned, runner.target, [each.symptom for each in known])
        # So that each cause leads a row, and is shrunk, one that has not yet done so goes first.
        gravest = found[0][0].level if found else None
        found.sort(key=lambda pair: (pair[0].level != gravest, pair[0].symptom in leading))
        leading.update(finding.symptom for finding, _ in found[:1])
        row = _row(runner, planned, outcome, found)
        if planned.probe == "base" and row.get("level"):
            on_base[group] = [finding for finding, _ in found]
        if PROBES[planned.probe] is plain and row["status"] in ("ok", "wrong"):
            runner.budget.estimator.record(planned.case, outcome.trial.backend_seconds)
        if found and is_compile_error(found[0][1].__cause__):
            if planned.probe == "base" and row["status"] == "error":
                unbuilt[group] = Skip(Cause.AFTER_FAILURE, "not run: it does not compile")
        elif row["status"] in ("wrong", "error") and row["level"] != Level.REFUSAL:
            yield row, False
            if device_is_usable(runner.device):
                row |= runner.investigate(planned, found[0][1], outcome.config)
        yield row, True
        if row["status"] != "ok" and not device_is_usable(runner.device):
            return  # the caller starts a fresh process for the rest


def _after_wrong_base(planned: PlannedCheck, on_base: Sequence[Finding]) -> Skip | None:
    """Where the factory's own arguments go wrong, other arguments would only repeat that as warnings."""
    if matches(planned.probe, BEYOND_THE_FACTORY) and any(f.kind not in contract.KINDS for f in on_base):
        return Skip(Cause.AFTER_FAILURE, "not run: it fails on the factory's own arguments")
    return None


def run_alone(
    target: Target, planned: PlannedCheck, options: CheckOptions, path: Path | None
) -> Iterator[bool]:
    """Yield whether one probe finds a fault. Each call's arguments go to `path` first, in case it crashes."""
    runner = ProbeRunner(target, planned.backend, planned.case.device, options)
    save = (lambda arguments: evidence.save(path, {"args": arguments.args})) if path else None
    yield not runner.unavailable and bool(
        runner.run(planned.probe, planned.case, save, each_config=True).faults
    )


def _row(
    runner: ProbeRunner, planned: PlannedCheck, outcome: ProbeResult, found: Sequence[tuple[Finding, Fault]]
) -> Row:
    """The first of the findings fills the columns, and the others go into `also`."""
    trial = outcome.trial
    deviation = "; ".join(
        why for probe, why in runner.backend.deviations.items() if matches(planned.probe, probe)
    )
    emulated = outcome.emulated or is_always_emulated(runner.backend.devices, planned.case)
    row: Row = {
        "mode": "emulated" if emulated else "native",
        "rule": str(runner.rule),
        "deviation": deviation,
    }
    if runner.target.backends[runner.backend.name].gpu_code == Sign.KERNEL and not planned.beside_card:
        row["launches"] = outcome.launches
    row["oracle"] = "; ".join(trial.oracles)
    row["holds"] = {True: "yes", False: "no", None: ""}[trial.holds]
    left_out = "; ".join(trial.left_out)
    if not found and trial.margin is None:
        cause = next(iter(trial.left_out.values()), Cause.NOT_APPLICABLE)
        row[MAY_RETRY] = cause == Cause.OVER_BUDGET
        return row | Skip(cause, left_out or "does not apply to this op").row()
    row["left_out"] = _as_json({"cause": c, "reason": shorten(why)} for why, c in trial.left_out.items())
    if not found:
        note = trial.remark or (left_out and f"in part: {left_out}")
        return row | {"status": "ok", "margin": trial.margin, "reason": shorten(note)}
    (finding, fault), *others = found
    row |= {"kind": fault.kind, "margin": fault.margin, "where": evidence.describe_location(fault)}
    if deviation and finding.cause != Cause.DISK_FULL:
        return row | Skip(Cause.KNOWN_DEVIATION, f"known deviation ({deviation}): {fault.reason}").row()
    row |= finding._asdict() | {"also": _as_json(other._asdict() for other, _ in others)}
    row["reproduce"] = evidence.reproduce(runner.target, planned, planned.case.shape, runner.options)
    if finding.level != Level.FAILURE and not runner.options.strict:
        return row | {"status": "skipped"}
    return row | {"status": "error" if fault.kind == "error" else "wrong"}


def _as_json(items: Iterable[Mapping[str, str]]) -> str:
    return json.dumps(listed) if (listed := list(items)) else ""
