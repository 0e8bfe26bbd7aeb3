"""The timing engine: the object in a worker that checks backends, takes samples, and checks them again."""

import contextlib
import gc
import random
from dataclasses import dataclass
from typing import Any

import torch

from opbench._compat import MissingFeature
from opbench.dispatch import Declined, OpsProxy
from opbench.errors import LoadError, describe_error
from opbench.process.workers import set_phase
from opbench.statuses import Cause, Status
from opbench.targets.missing_dtypes import why_not_built_for
from opbench.targets.op_failures import IN_REFERENCE, OpFailure
from opbench.targets.target import Target
from opbench.timing import rows
from opbench.timing.clocks import ClockUnusable
from opbench.timing.devices import CpuDevice, open_device
from opbench.timing.options import TimingOptions
from opbench.timing.phases import HARNESS_PHASE
from opbench.timing.reference import NotTimed
from opbench.timing.rows import Row
from opbench.timing.timed_case import CaseFacts, CaseSetup, SharedInputsChanged, TimedCase, WrongAsGraph
from opbench.validation.memory import allocation_failed, cause_of, is_out_of_memory, too_large
from opbench.validation.state import Guard

_PADS = 96


@dataclass(frozen=True)
class Failure:
    """A step's answer when it failed."""

    row: Row
    needs_new_worker: bool = False  # there is no telling what state it left behind
    only_this_clock: bool = False  # otherwise it costs all of the backend's rows


class Engine:
    """Holds one `TimedCase` at a time. With `is_paired`, it takes turns with another engine."""

    def __init__(
        self, target: Target, options: TimingOptions, layout_seed: int | None = None, is_paired: bool = False
    ) -> None:
        self.target, self.options, self.is_paired = target, options, is_paired
        self._layout = None if layout_seed is None else random.Random(layout_seed)
        self._proxy: OpsProxy | None = None
        self._device: CpuDevice | None = None
        self._case: TimedCase | None = None
        self._held = contextlib.ExitStack()

    def load_case(self, setup: CaseSetup) -> CaseFacts | Failure:
        set_phase(HARNESS_PHASE)
        try:
            self._proxy = self._proxy or self.target.load()
            opened = open_device(setup.case.device, self.options.cache, setup.threads)
            self._device = self._held.enter_context(opened)
            self._held.enter_context(Guard())
            self._held.enter_context(torch.enable_grad())
            self._padding = self._shuffled_heap()
            set_phase(IN_REFERENCE)
            self._case = TimedCase(self._proxy, setup, self._device, self.options.seed, self.is_paired)
            return self._case.facts
        except (Exception, SystemExit) as error:
            return self._failure(error, is_out_of_memory(error))

    def _shuffled_heap(self) -> list[bytearray]:
        """Blocks that move the tensors, alike on both sides. Otherwise fresh workers repeat one layout."""
        if self._layout is None:
            return []
        pads = [bytearray(int(2 ** self._layout.uniform(5, 17))) for _ in range(_PADS)]
        return self._layout.sample(pads, _PADS // 2)

    def step(self, name: str, *args: Any) -> Any:
        """The answer of this method of the `TimedCase`, a `Failure`, or `SharedInputsChanged`."""
        assert self._case is not None
        set_phase(HARNESS_PHASE)
        try:
            return getattr(self._case, name)(*args)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            dtype, asked = self._case.setup.case.dtype, self.options.dtypes
            why = name == "first_call" and why_not_built_for(dtype, error, self._case.proxy, asked)
            failure = self._failure(Declined(why) if why else error, allocation_failed(error))
        # Another backend may have been the cause.
        is_excused = failure.row["status"] != Status.CRASHED and self._case.shared_inputs_changed()
        return SharedInputsChanged() if is_excused else failure

    def release_case(self) -> None:
        self._case = self._device = None
        gc.collect(1)  # a caught exception's frames hold tensors
        self._held.close()
        if self.is_paired and torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the other side needs the card's memory too

    def _failure(self, error: BaseException, is_too_large: bool) -> Failure:
        row = _row_of(error, is_too_large)
        try:
            if self._device:
                self._device.synchronize()
        except RuntimeError:
            row = rows.failure(Status.CRASHED, Cause.CRASH, f"broke the CUDA context: {row['reason']}")
            return Failure(row, needs_new_worker=True)
        if isinstance(error, ClockUnusable):
            return Failure(row, needs_new_worker=error.attempted, only_this_clock=True)
        is_unexpected = row["status"] in (Status.ERROR, Status.CRASHED) and not isinstance(error, NotTimed)
        return Failure(row, is_unexpected, only_this_clock=isinstance(error, WrongAsGraph))


def _row_of(error: BaseException, is_too_large: bool) -> Row:
    if isinstance(error, NotTimed):
        return rows.failure(error.status, error.cause, error.reason)
    if isinstance(error, LoadError):
        return rows.failure(Status.ERROR, Cause.LOAD_FAILURE, OpFailure.of_loading(error).reason)
    if isinstance(error, ClockUnusable):
        return rows.failure(Status.SKIPPED, error.cause, str(error))
    if isinstance(error, (Declined, MissingFeature)):
        return rows.failure(Status.SKIPPED, cause_of(error), f"declined: {error}")
    if is_too_large:
        return rows.failure(Status.SKIPPED, Cause.OUT_OF_MEMORY, str(too_large(error)))
    if isinstance(error, SystemExit):
        return rows.failure(Status.CRASHED, Cause.CRASH, f"it called sys.exit({error.code!r})")
    return rows.failure(Status.ERROR, cause_of(error), describe_error(error))
