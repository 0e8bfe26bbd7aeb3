"""Load one backend, run a probe on it, and shrink what fails."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opbench import jit
from opbench._compat import MissingFeature
from opbench.dispatch import Declined
from opbench.dispatch.backend import Kernel
from opbench.dispatch.devices import has_card, virtual_device, virtual_operations
from opbench.dispatch.runners import NotInstalled, Unavailable
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, describe_error, file_at_fault
from opbench.jit.emulator import session
from opbench.process.workers import set_phase
from opbench.statuses import Cause
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case, label
from opbench.targets.missing_dtypes import why_not_built_for
from opbench.targets.target import Target
from opbench.validation import autotuning, evidence, memory, state
from opbench.validation.budget import RETRY_FACTOR, Budget
from opbench.validation.levels import symptom_of
from opbench.validation.plan import CheckOptions, PlannedCheck, Skip
from opbench.validation.probes import PROBES
from opbench.validation.probes.inputs import plain
from opbench.validation.rule import Fault, OutsideDomain, Rule
from opbench.validation.shapes import stressed
from opbench.validation.shrinking import Shrinker
from opbench.validation.trial import IN_BACKEND, Trial, device_is_usable
from opbench.virtual.card import unsupported_in

Row = dict[str, Any]

EMULATED_PROGRAMS = {"quick": 200, "full": 2000}
CONFIGS_SHARE = 1 / 4  # of the timeout, for a backend's autotune configurations on all derived shapes
_UNLIMITED = ("gpu.stride", "gpu.grid", "gpu.huge", "gpu.overflow")  # they run few blocks, whatever the grid
_LACKS = {"deterministic": "not deterministic", "batch_invariant": "not batch-invariant"}
_NO_BATCH = "the factory's first dimension is no batch of independent rows"
_ATOMICS = "it adds floats atomically, in an order that a GPU does not fix"


@dataclass
class ProbeResult:
    trial: Trial
    faults: list[Fault]
    emulated: bool
    launches: int  # of emulated kernels
    config: int | None  # the index of the autotune configuration that has the fault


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
            target.state.can_trace,
        )
        self._shrink = Shrinker(target.fixed, options.timeout)
        self._on_base: set[str] = set()  # symptoms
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
                file = "" if isinstance(error, (NotInstalled, Unavailable)) else file_at_fault(error)
                return None, Skip(Cause.UNAVAILABLE if cause == Cause.EXCEPTION else cause, reason, line=file)
        if mismatch := self.backend.wrong_device(torch.device(self.device).type):
            return None, Skip(Cause.OTHER_DEVICE, mismatch)
        if (kernel := self.backend.resolve()) is None:
            runner = self.backend.runner
            return None, Skip(runner.cause, f"unavailable: {self.backend.failure}", line=runner.file_at_fault)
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
        is_taken = not trial.faults and set(trial.left_out.values()) <= {Cause.OUTSIDE_DOMAIN}
        if trial.holds is None and is_taken and probe in options.required:
            trial.observe(f"it cannot be observed: {'; '.join(trial.left_out) or _NO_BATCH}")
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
            # Each dimension may have a fault of its own, unless this one shows on the default shape too.
            self._on_base |= {symptom} if planned.probe == "base" else set()
            dimension = "" if symptom in self._on_base else stressed(case.shape, self.target.probed_shape)
            group = PROBES[planned.probe], label(case.variant), symptom, dimension
            shape = self._shrink(case.shape, fails, group)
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
