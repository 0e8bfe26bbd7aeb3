"""The worker's side of a check: run one backend's probes, and turn each outcome into a row."""

import contextlib
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opbench import jit
from opbench._compat import MissingFeature
from opbench.dispatch import Declined
from opbench.dispatch.backend import Kernel
from opbench.dispatch.devices import has_card, virtual_device, virtual_operations
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, describe_error, shorten
from opbench.jit.emulator import session
from opbench.machine.allocator import steady_allocator
from opbench.process.workers import set_phase
from opbench.statuses import Cause, Level
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case, label
from opbench.targets.error_locations import is_compile_error
from opbench.targets.gpu_code import Sign
from opbench.targets.missing_dtypes import why_not_built_for
from opbench.targets.target import Target
from opbench.validation import autotuning, contract, evidence, memory, state
from opbench.validation.budget import RETRY_FACTOR, Budget
from opbench.validation.levels import Finding, findings_of, symptom_of
from opbench.validation.plan import BEYOND_THE_FACTORY, CheckOptions, PlannedCheck, Skip, matches
from opbench.validation.probes import PROBES, plain
from opbench.validation.rule import Fault, OutsideDomain, Rule
from opbench.validation.shrinking import Shrinker
from opbench.validation.trial import IN_BACKEND, Trial, device_is_usable
from opbench.virtual.card import unsupported_in

Row = dict[str, Any]

MAY_RETRY = "may_retry"  # no column: it tells the caller that larger budgets may let this check run
EMULATED_PROGRAMS = {"quick": 200, "full": 2000}
CONFIGS_SHARE = 1 / 4  # of the timeout, for a backend's autotune configurations on all derived shapes
_UNLIMITED = ("gpu.stride", "gpu.grid", "gpu.huge", "gpu.overflow")  # they run few blocks, whatever the grid
_LACKS = {"deterministic": "not deterministic", "batch_invariant": "not batch-invariant"}
_ATOMICS = "it adds floats atomically, in an order that a GPU does not fix"


@dataclass
class ProbeResult:
    trial: Trial
    faults: list[Fault]
    emulated: bool
    launches: int  # of emulated kernels
    config: int | None  # the index of the autotune configuration that has the fault


def is_always_emulated(devices: tuple[str, ...] | None, case: Case) -> bool:
    """Whether all rows of a backend that serves `devices` are emulated, whatever it launches."""
    return case.virtual or (devices == ("cuda",) and not has_card())


def run_probes(
    target: Target, checks: Sequence[PlannedCheck], options: CheckOptions
) -> Iterator[tuple[Row, bool]]:
    """Yields (row, is final). A failure is also sent before shrinking, which may kill the process."""
    with steady_allocator():  # page faults would take a sixth of the time
        yield from _run_each(ProbeRunner(target, checks[0].backend, checks[0].case.device, options), checks)


def _run_each(runner: "ProbeRunner", checks: Sequence[PlannedCheck]) -> Iterator[tuple[Row, bool]]:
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
        row = runner.row(planned, outcome, found)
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


def run_saving_inputs(
    target: Target, planned: PlannedCheck, options: CheckOptions, path: Path | None
) -> Iterator[None]:
    """Run a probe that is expected to kill the process, saving each call's arguments first."""
    runner = ProbeRunner(target, planned.backend, planned.case.device, options)
    if not runner.unavailable:
        runner.run(
            planned.probe, planned.case, (lambda a: evidence.save(path, {"args": a.args})) if path else None
        )
    yield None


class ProbeRunner:
    """Loads one backend, runs probes on it, and shrinks their failures."""

    def __init__(self, target: Target, backend: str, device: str, options: CheckOptions) -> None:
        set_phase(IN_BACKEND)
        self.target, self.options, self.device = target, options, device
        self.proxy = target.load()
        self.backend = self.proxy.backends[backend]
        self.rule = options.rule or self.proxy.spec.rule or Rule()
        if not isinstance(self.rule, Rule):
            raise UsageError(f"the rule of {target.name} must be an opbench.Rule, not {self.rule!r}")
        self.needs_emulation = device == "cpu" and self.backend.devices == ("cuda",) and not has_card()
        self._kernel, self.unavailable = self._load()
        self.budget = Budget(
            self.proxy,
            target.probed_shape,
            options,
            lambda case: self.run("base", case).trial.backend_seconds,
        )
        self._shrink = Shrinker(target.fixed, options.timeout)
        self._judged: set[str] = set()  # the dtypes in which a row has named its oracle
        self._config_seconds = options.timeout * CONFIGS_SHARE
        self._reruns: dict[tuple[Any, ...], list[Fault]] = {}

    def _load(self) -> tuple[Kernel | None, Skip | None]:
        """The kernel, or why there is none."""
        if self.needs_emulation:
            try:
                with jit.emulate():
                    return self.backend.loader(), None
            except Exception as error:
                cause = memory.cause_of(error)
                reason = f"unavailable, and cannot be emulated: {describe_error(error)}"
                return None, Skip(Cause.UNAVAILABLE if cause == Cause.EXCEPTION else cause, reason)
        if mismatch := self.backend.wrong_device(torch.device(self.device).type):
            return None, Skip(Cause.OTHER_DEVICE, mismatch)
        if (kernel := self.backend.resolve()) is None:
            return None, Skip(self.backend.runner.cause, f"unavailable: {self.backend.failure}")
        return kernel, None

    def _call(self, *args: Any) -> Any:
        if reason := self.backend.declines(args, {}):
            raise Declined(f"declined: {reason}")
        assert self._kernel is not None
        return self._kernel(*args)

    def run(
        self,
        probe: str,
        case: Case,
        before_call: Callable[[Arguments], Any] | None = None,
        *,
        each_config: bool = False,
        config: int | None = None,
        is_retry: bool = False,
    ) -> ProbeResult:
        """With `each_config`, a shape's probe goes on to each autotune configuration. `config` forces one."""
        options = self.options
        trial = Trial(
            self.proxy,
            self._call,
            case,
            seed=options.seed,
            rule=self.rule,
            full=options.level == "full",
            backward=options.backward and self.backend.backward,
            poison=not self.backend.compiles_per_shape,  # the mode that poisons would change what is compiled
            defers_oracle=case.dtype in self._judged and probe not in ("base", "shape.given"),
            reuses_buffers=self.backend.reuses_buffers or options.reuses_buffers,
            parameters=argument_names(self._kernel) if self._kernel and probe.startswith("argument.") else (),
            before_call=before_call,
        )
        is_chosen = options.only is not None and (options.shapes or not case.shape)
        level = "full" if case.shape == self.target.probed_shape else options.level
        programs = (
            None
            if is_chosen or probe in _UNLIMITED
            else EMULATED_PROGRAMS[level] * (RETRY_FACTOR if is_retry else 1)
        )
        operations = virtual_operations()
        with contextlib.ExitStack() as stack:
            tuners = stack.enter_context(autotuning.watched())
            tuners.index = config
            needs_all_configs = each_config and (bool(is_chosen) or probe in ("base", "shape.given"))
            if emulation := stack.enter_context(_emulation(case, programs)):
                emulation.tries_one_config = not needs_all_configs
            if case.device != "cpu":
                stack.enter_context(torch.cuda.device(case.device))
            stack.enter_context(state.tf32(case.device, allowed=False))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.inference_mode(False))
            try:
                PROBES[probe](trial)
                if each_config and PROBES[probe] is plain:
                    self._check_configs(trial, tuners, needs_all_configs)
            except Fault as error:
                trial.faults.append(error.with_traceback(None))
            except (OutsideDomain, MemoryError, RuntimeError) as error:
                is_skip = isinstance(error, (OutsideDomain, Declined, MissingFeature))
                if not (is_skip or memory.is_out_of_memory(error)):
                    raise
                trial.margin, trial.left_out = None, {}
                trial.leave_out(error if is_skip else memory.too_large(error, "the comparison"))
        for fault in list(trial.faults) if virtual_device() else ():
            if limit := unsupported_in(fault.__cause__):
                trial.margin, trial.left_out = None, {limit: Cause.UNSUPPORTED}
                trial.faults.remove(fault)
        if trial.holds and emulation and emulation.adds_floats_atomically:
            trial.observe(_ATOMICS)  # the emulator always takes the same order
        if trial.holds is False and (name := options.required.get(probe)):
            trial.faults.append(Fault(_LACKS[name], f"{name} is required, but {trial.remark}"))
        self._judged |= {case.dtype} if trial.oracles else set()
        interpreting = (
            case.device != "cpu" and os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules
        )
        launches = emulation.launches if emulation else 0
        emulated = bool(launches) or interpreting or virtual_operations() > operations
        return ProbeResult(trial, trial.faults, emulated, launches, tuners.index)

    def _check_configs(self, trial: Trial, tuners: autotuning.Tuners, needs_all: bool) -> None:
        """Each costs a compile, so the derived shapes of the full level share a time budget for them."""
        if needs_all or trial.full:
            start, seconds = time.monotonic(), trial.backend_seconds
            autotuning.check_each(trial, tuners, math.inf if needs_all else self._config_seconds)
            self._config_seconds -= 0 if needs_all else time.monotonic() - start
            trial.backend_seconds = seconds

    def missing_dtype(self, outcome: ProbeResult) -> Skip | None:
        """The skip for a dtype that nobody named, if the first call found no kernel for it."""
        trial = outcome.trial
        if not outcome.faults or trial.margin is not None:
            return None
        error = outcome.faults[-1].__cause__
        why = why_not_built_for(trial.case.dtype, error, self.proxy, self.options.dtypes)
        return Skip(Cause.DECLINED, why) if why else None

    def row(self, planned: PlannedCheck, outcome: ProbeResult, found: Sequence[tuple[Finding, Fault]]) -> Row:
        """The first of the findings fills the columns, and the others go into `also`."""
        trial = outcome.trial
        deviation = "; ".join(
            why for probe, why in self.backend.deviations.items() if matches(planned.probe, probe)
        )
        emulated = outcome.emulated or is_always_emulated(self.backend.devices, planned.case)
        row: Row = {
            "mode": "emulated" if emulated else "native",
            "rule": str(self.rule),
            "deviation": deviation,
        }
        if self.target.backends[self.backend.name].gpu_code == Sign.KERNEL and not planned.beside_card:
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
        row["reproduce"] = evidence.reproduce(self.target, planned, planned.case.shape, self.options)
        if finding.level != Level.FAILURE and not self.options.strict:
            return row | {"status": "skipped"}
        return row | {"status": "error" if fault.kind == "error" else "wrong"}

    def investigate(self, planned: PlannedCheck, fault: Fault, config: int | None) -> Row:
        """Shrink the failure and save its tensors."""
        case, symptom = planned.case, symptom_of(fault)
        smallest, shape = fault, dict(case.shape)

        def fails(candidate: Mapping[str, int]) -> bool:
            nonlocal smallest
            again = self._rerun(planned, replace(case, shape=candidate), config)
            alike = [each for each in again if symptom_of(each) == symptom]
            smallest = alike[0] if alike else smallest
            return bool(alike)

        if not self.backend.compiles_per_shape and not planned.probe.startswith("gpu."):
            shape = self._shrink(case.shape, fails, (PROBES[planned.probe], label(case.variant), symptom))
        assert self.options.artifacts is not None
        path = evidence.artifact_path(Path(self.options.artifacts), planned, self.options.seed)
        return {
            "shrunk_shape": label(shape),
            "reproduce": evidence.reproduce(self.target, planned, shape, self.options),
            "artifact": evidence.save(
                path, smallest.tensors | evidence.error_map(fault) | {"cause": smallest.reason}
            ),
        }

    def _rerun(self, planned: PlannedCheck, case: Case, config: int | None) -> list[Fault]:
        # All shape probes do the same, so they share their way down.
        key = (PROBES[planned.probe], case.dtype, label(case.shape), label(case.variant), config)
        if key not in self._reruns:
            if len(self._reruns) > 256:
                self._reruns.clear()
            usable = device_is_usable(self.device) and not self.budget.skip(planned, case)
            self._reruns[key] = self.run(planned.probe, case, config=config).faults if usable else []
        return self._reruns[key]


def _emulation(case: Case, programs: int | None) -> contextlib.AbstractContextManager[Any]:
    if case.device == "cpu":
        return jit.emulate(programs)
    return session.budget(programs) if case.virtual else contextlib.nullcontext()


def _as_json(items: Iterable[Mapping[str, str]]) -> str:
    return json.dumps(listed) if (listed := list(items)) else ""
