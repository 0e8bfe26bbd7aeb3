"""The worker's side of a check: run one backend's probes, and turn each outcome into a row."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opbench import jit
from opbench._compat import MissingFeature
from opbench.dispatch import Declined
from opbench.dispatch.backend import Kernel
from opbench.dispatch.devices import has_card, virtual_device, virtual_operations
from opbench.errors import UsageError, describe_error, shorten
from opbench.jit.emulator import session
from opbench.machine.allocator import steady_allocator
from opbench.process.workers import set_phase
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case, label
from opbench.targets.error_locations import is_compile_error
from opbench.targets.gpu_code import Sign
from opbench.targets.missing_dtypes import why_not_built_for
from opbench.targets.target import Target
from opbench.validation import autotuning, evidence, memory, state
from opbench.validation.budget import Budget
from opbench.validation.plan import CheckOptions, PlannedCheck, Skip, matches
from opbench.validation.probes import PROBES, plain
from opbench.validation.rule import Fault, OutsideDomain, Rule
from opbench.validation.shrinking import shrink
from opbench.validation.trial import IN_BACKEND, Trial
from opbench.virtual.card import unsupported_in

Row = dict[str, Any]

EMULATED_PROGRAMS = {"quick": 200, "full": 2000}
CONFIGS_SHARE = 1 / 4  # of the timeout, for a backend's autotune configurations on all derived shapes
_UNLIMITED = ("gpu.stride", "gpu.grid", "gpu.huge", "gpu.overflow")  # they run few blocks, whatever the grid
_CAUSES_OF_KINDS = {"mutation": Cause.MUTATES_INPUT, "global state": Cause.CHANGES_STATE}


@dataclass
class ProbeResult:
    trial: Trial
    fault: Fault | None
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
    for planned in checks:
        group = planned.case.dtype, label(planned.case.variant)
        if skip := runner.unavailable or unbuilt.get(group) or runner.budget.skip(planned, planned.case):
            yield skip.row() | {"kind": "unavailable" if runner.unavailable else ""}, True
            continue
        outcome = runner.run(planned.probe, planned.case, each_config=True)
        if planned.probe == "base" and (skip := runner.missing_dtype(outcome)):
            unbuilt[group] = skip
            yield skip.row(), True
            continue
        row = runner.row(planned, outcome)
        if PROBES[planned.probe] is plain and row["status"] in ("ok", "wrong"):
            runner.budget.estimator.record(planned.case, outcome.trial.backend_seconds)
        if outcome.fault and is_compile_error(outcome.fault.__cause__):
            if planned.probe == "base" and row["status"] == "error":
                unbuilt[group] = Skip(Cause.AFTER_FAILURE, "not run: it does not compile")
        elif row["status"] in ("wrong", "error"):
            yield row, False
            if runner.device_is_usable():
                row |= runner.investigate(planned, outcome)
        yield row, True
        if row["status"] != "ok" and not runner.device_is_usable():
            return  # the caller starts a fresh process for the rest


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
        self._shrunk: dict[tuple[Any, ...], dict[str, int]] = {}
        self._config_seconds = options.timeout * CONFIGS_SHARE
        self._reruns: dict[tuple[Any, ...], Fault | None] = {}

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
            before_call=before_call,
        )
        is_chosen = options.only is not None and (options.shapes or not case.shape)
        level = "full" if case.shape == self.target.probed_shape else options.level
        programs = None if is_chosen or probe in _UNLIMITED else EMULATED_PROGRAMS[level]
        fault, operations = None, virtual_operations()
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
                fault = error.with_traceback(None)
            except (OutsideDomain, MemoryError, RuntimeError) as error:
                is_skip = isinstance(error, (OutsideDomain, Declined, MissingFeature))
                if not (is_skip or memory.is_out_of_memory(error)):
                    raise
                trial.margin, trial.left_out = None, {}
                trial.leave_out(error if is_skip else memory.too_large(error, "the comparison"))
        if fault and virtual_device() and (limit := unsupported_in(fault.__cause__)):
            trial.margin, trial.left_out, fault = None, {limit: Cause.UNSUPPORTED}, None
        interpreting = (
            case.device != "cpu" and os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules
        )
        launches = emulation.launches if emulation else 0
        emulated = bool(launches) or interpreting or virtual_operations() > operations
        return ProbeResult(trial, fault, emulated, launches, tuners.index)

    def _check_configs(self, trial: Trial, tuners: autotuning.Tuners, needs_all: bool) -> None:
        """Each costs a compile, so the derived shapes of the full level share a time budget for them."""
        if needs_all or trial.full:
            start, seconds = time.monotonic(), trial.backend_seconds
            autotuning.check_each(trial, tuners, math.inf if needs_all else self._config_seconds)
            self._config_seconds -= 0 if needs_all else time.monotonic() - start
            trial.backend_seconds = seconds

    def missing_dtype(self, outcome: ProbeResult) -> Skip | None:
        """The skip for a dtype that nobody named, if the first call found no kernel for it."""
        trial, fault = outcome.trial, outcome.fault
        if fault is None or trial.margin is not None:
            return None
        why = why_not_built_for(trial.case.dtype, fault.__cause__, self.proxy, self.options.dtypes)
        return Skip(Cause.DECLINED, why) if why else None

    def row(self, planned: PlannedCheck, outcome: ProbeResult) -> Row:
        trial, fault = outcome.trial, outcome.fault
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
        if fault is None:
            left_out = "; ".join(trial.left_out)
            if trial.margin is None:
                cause = next(iter(trial.left_out.values()), Cause.NOT_APPLICABLE)
                return row | Skip(cause, left_out or "does not apply to this op").row()
            note = trial.remark or (left_out and f"in part: {left_out}")
            return row | {"status": "ok", "margin": trial.margin, "reason": shorten(note)}
        row |= {"kind": fault.kind, "margin": fault.margin, "where": evidence.describe_location(fault)}
        cause = _cause_of_fault(fault)
        if deviation and cause != Cause.DISK_FULL:
            return row | Skip(Cause.KNOWN_DEVIATION, f"known deviation ({deviation}): {fault.reason}").row()
        row["reproduce"] = evidence.reproduce(self.target, planned, planned.case.shape, self.options)
        status = "error" if fault.kind == "error" else "wrong"
        return row | {"status": status, "cause": cause.value, "reason": shorten(fault.reason)}

    def investigate(self, planned: PlannedCheck, outcome: ProbeResult) -> Row:
        """Shrink the failure and save its tensors."""
        assert outcome.fault is not None
        case, fault = planned.case, outcome.fault
        smallest, shape = fault, dict(case.shape)

        def fails(candidate: Mapping[str, int]) -> bool:
            nonlocal smallest
            again = self._rerun(planned, replace(case, shape=candidate), outcome.config)
            if again is None or _signature(again) != _signature(fault):
                return False
            smallest = again
            return True

        if not self.backend.compiles_per_shape and not planned.probe.startswith("gpu."):
            group = (PROBES[planned.probe], label(case.variant), *_signature(fault))
            shape = self._shrunk[group] = shrink(
                case.shape, fails, self._shrunk.get(group), self.target.fixed
            )
        assert self.options.artifacts is not None
        path = evidence.artifact_path(Path(self.options.artifacts), planned, self.options.seed)
        return {
            "shrunk_shape": label(shape),
            "reproduce": evidence.reproduce(self.target, planned, shape, self.options),
            "artifact": evidence.save(
                path, smallest.tensors | evidence.error_map(fault) | {"cause": smallest.reason}
            ),
        }

    def _rerun(self, planned: PlannedCheck, case: Case, config: int | None) -> Fault | None:
        # All shape probes do the same, so they share their way down.
        key = (PROBES[planned.probe], case.dtype, label(case.shape), label(case.variant), config)
        if key not in self._reruns:
            if len(self._reruns) > 256:
                self._reruns.clear()
            usable = self.device_is_usable() and not self.budget.skip(planned, case)
            self._reruns[key] = self.run(planned.probe, case, config=config).fault if usable else None
        return self._reruns[key]

    def device_is_usable(self) -> bool:
        """Whether the CUDA context still works. After an illegal access, every call fails."""
        try:
            if self.device != "cpu":
                torch.cuda.synchronize(self.device)
        except RuntimeError:
            return False
        return True


def _emulation(case: Case, programs: int | None) -> contextlib.AbstractContextManager[Any]:
    if case.device == "cpu":
        return jit.emulate(programs)
    return session.budget(programs) if case.virtual else contextlib.nullcontext()


def _cause_of_fault(fault: Fault) -> Cause:
    if fault.__cause__ is None:
        return _CAUSES_OF_KINDS.get(fault.kind, Cause.WRONG_RESULT)
    cause = memory.cause_of(fault.__cause__)
    is_rejected = cause == Cause.EXCEPTION and is_compile_error(fault.__cause__)
    return Cause.BROKEN_SOURCE if is_rejected else cause


def _signature(fault: Fault) -> tuple[str, ...]:
    """What must stay the same while a failure shrinks."""
    return fault.kind, type(fault.__cause__).__name__
