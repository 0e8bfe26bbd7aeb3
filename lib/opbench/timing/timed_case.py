"""The engine's steps for one case. `driver` calls them in the order in which they stand here."""

import contextlib
import os
import random
import threading
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import torch

from opbench.dispatch import OpsProxy, tuning
from opbench.dispatch.choice import CHOSEN
from opbench.sources import on_behalf_of, wrapping
from opbench.statuses import Cause, Status
from opbench.targets.cases import Case
from opbench.timing import identity
from opbench.timing.backend import TimedBackend
from opbench.timing.ceilings import Ceilings
from opbench.timing.clocks import time_calls
from opbench.timing.devices import CpuDevice
from opbench.timing.new_values import NewValues
from opbench.timing.noise_control import BUSY_NOTE, OtherLoad, Retaking
from opbench.timing.options import WITH_BACKWARD
from opbench.timing.reference import UPSTREAM, NotTimed, ReferenceRun, Traffic, require_room_for_inputs
from opbench.timing.rows import Row
from opbench.timing.work import Inputs

_CHECKED_SHARE = 0.15  # of the samples, chosen at random, are followed by a checked batch
_CHECKING_SHARE = 0.25  # of the time since the clock was opened, at most
_SLOW_SECONDS = 0.05  # a sample this long gets a checked batch of one call
_BATCHED_SECONDS = 0.002  # no clock batches a longer call
_LEADING_CALLS = 3


@dataclass(frozen=True)
class CaseSetup:
    case: Case
    direction: str
    backends: int  # how many will be timed
    threads: int | None
    share_inputs: bool = True
    check_room: bool = True  # False when the case is known to fit in memory


@dataclass(frozen=True)
class CaseFacts:
    tensors: list[str]  # dtypes and shapes, on which two sides must agree
    traffic: Traffic
    threads: int
    gpu_uuid: str | None


@dataclass(frozen=True)
class ClosedClock:
    columns: Row  # those that only the worker knows
    notes: dict[str, str]
    others_use_cpu: bool


class SharedInputsChanged:
    """A step's answer when some backend began to change the shared inputs after its first call."""


class WrongAsGraph(NotTimed):
    """A backend's CUDA graph is wrong, which says nothing about its other clocks."""


class TimedCase:
    """Samples are taken on the first of two draws of the inputs. Checked batches take each draw in turn."""

    def __init__(
        self, proxy: OpsProxy, setup: CaseSetup, device: CpuDevice, seed: int, is_paired: bool
    ) -> None:
        self.proxy, self.setup, self.device, self.is_paired = proxy, setup, device, is_paired
        backward = setup.direction == WITH_BACKWARD
        if setup.check_room:
            require_room_for_inputs(proxy, setup.case)
        self.first = ReferenceRun(proxy, setup.case, backward, seed)
        if setup.check_room:
            self.first.require_room(setup.backends, 1 + is_paired)
        self.second = ReferenceRun(proxy, setup.case, backward, seed + 1, fresh=True)
        self.new_values = NewValues(self.first, self.second, seed)
        self.shared_inputs = self._new_inputs() if setup.share_inputs else None
        self.backends: dict[str, TimedBackend] = {}
        self.sources: dict[tuple[str, str], Retaking] = {}
        self.random, self.last_checked = random.Random(), self.first
        self.cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        tensors = self.first.arguments.tensors.values()
        self.facts = CaseFacts(
            [f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.") for tensor in tensors],
            self.first.traffic(),
            torch.get_num_threads(),
            device.uuid,
        )

    def _new_inputs(self, also_writable: set[str] | None = None) -> Inputs:
        return Inputs(self.first.arguments, self.first.writable | (also_writable or set()))

    def first_call(self, name: str) -> float:
        """Load a backend, and call and check it once. Returns the seconds that took."""
        backend = self.backends[name] = TimedBackend(name, self.device)
        inputs = self.shared_inputs or self._new_inputs()
        try:
            with on_behalf_of(self.proxy.backends[name]):
                backend.load_and_check(self.first, inputs)
        finally:
            if changed := inputs.changed():
                inputs.renew()
        declared, given = self.proxy.backends[name], self.first.arguments
        if declared.reuses_buffers:
            trained = [each for each, tensor in given.tensors.items() if tensor.requires_grad]
            undeclared = changed.difference(trained, given.within([UPSTREAM]))
        else:
            undeclared = changed
        if undeclared and "*" not in declared.deviations:  # it would fail every probe
            raise _mutation(undeclared, "which the op does not declare")
        if changed:
            backend.work.inputs = self._new_inputs(changed)
            note = f"it changes {' and '.join(sorted(changed))}, which was put back before each call"
            backend.notes["mutates_inputs"] = note
        return backend.first_call_seconds

    def prepare(self, name: str) -> None:
        """Measure a backend's memory, and check that its answers follow its inputs."""
        for each in self.backends.values():
            each.first_result = None
        backend = self.backends[name]
        backend.measure_memory()
        self._require_unchanged(backend)
        backend.require_fresh_answers(self.first, self.new_values)

    def open_clock(self, name: str, clock: str, core: int | None, new_values: bool) -> float:
        """Returns the clock's shortest sample.

        Two sides are timed on one `core`, since cores differ in speed.
        With `new_values`, each sample is one call, on values that no call has seen.
        """
        backend = self.backends[name]
        with backend.running():
            watch = backend.watches[clock] = self.device.open_clock(clock, backend.work)
        on_cpu = self.device.name == "cpu"
        self.sources[name, clock] = Retaking(watch, on_cpu=on_cpu, whole_warm_up=self.is_paired)
        self.changes_values = new_values
        if new_values:
            backend.notes["new_values"] = "each call had new values, since repeated ones are faster"
        self.core = core if core in self.cores and len(self.cores) > 1 else None
        if self.core is not None and torch.get_num_threads() <= len(self.cores):
            _confine_other_threads(self.cores - {self.core})
        self.other_load, self.opened_at, self.checking_seconds = OtherLoad(), perf_counter(), 0.0
        return 0.0 if new_values else watch.shortest_sample

    def measure(self, name: str, clock: str, calls: int) -> float:
        """Seconds a call, over one batch. Now and then a checked batch follows."""
        backend = self.backends[name]
        if self.core is not None:  # go there, but do not pass the confinement on to threads that it starts
            os.sched_setaffinity(0, {self.core})
            os.sched_setaffinity(0, self.cores)
        with backend.running(), wrapping.at_full_speed(), contextlib.ExitStack() as held:
            if self.changes_values and backend.takes_new_values:
                held.enter_context(self.new_values.in_every_batch(backend.work))
            seconds = self.sources[name, clock].measure(calls)
        start = perf_counter()
        has_time = self.checking_seconds + 2 * seconds < _CHECKING_SHARE * (start - self.opened_at)
        if has_time and self.random.random() < _CHECKED_SHARE:
            draw = self.first if self.last_checked is self.second else self.second
            self._check(backend, clock, calls, draw, "inside a timed batch")
            self.checking_seconds += perf_counter() - start
        return seconds

    def close_clock(self, name: str, clock: str, calls: int, rounds: int) -> ClosedClock:
        """Check once more, on the second draw. `calls` and `rounds` are those of the samples that count."""
        backend, source = self.backends[name], self.sources[name, clock]
        others_use_cpu = self.other_load.fills_a_core()
        if self.core is not None:
            _confine_other_threads(self.cores)
        if self.last_checked is self.second and source.seconds < _SLOW_SECONDS:
            self._check(backend, clock, calls, self.first, "after timing")
        self._check(backend, clock, calls, self.second, "after timing, on fresh values")
        watch = backend.watches[clock]
        columns = {
            "peak_bytes": backend.peak_bytes,
            "threads": torch.get_num_threads(),
            "cache": watch.cache,
            "calls_per_sample": calls * watch.calls_in_one,
            "disturbed": source.is_disturbed(rounds),
        }
        notes = self.first.notes | backend.notes | watch.notes
        return ClosedClock(
            columns, notes | ({"busy_cpu": BUSY_NOTE} if columns["disturbed"] else {}), others_use_cpu
        )

    def _check(self, backend: TimedBackend, clock: str, calls: int, draw: ReferenceRun, when: str) -> None:
        """Check a batch on this draw's values. Freed memory then holds only the other draw's answers."""
        self._require_unchanged(backend)
        self.last_checked = draw
        with backend.work.inputs.holding(draw.arguments) as in_place:
            try:
                if clock != "graph":
                    is_slow = self.sources[backend.name, clock].seconds >= _SLOW_SECONDS
                    backend.check_batch(draw, clock, calls if is_slow else max(calls, 2), when)
                elif in_place and (fault := backend.replay_fault(draw, clock)):
                    raise WrongAsGraph(Status.WRONG, Cause.WRONG_RESULT, f"as a graph: {fault}")
            finally:  # before the usual values are put back
                changed = backend.work.inputs.changed()
        if changed:
            raise _mutation(changed, "while it is timed")

    def _require_unchanged(self, backend: TimedBackend) -> None:
        if changed := backend.work.inputs.changed():
            raise _mutation(changed, "while it is timed")

    def shared_inputs_changed(self) -> bool:
        return bool(self.shared_inputs and self.shared_inputs.changed())

    def try_new_values(self, name: str, timed_seconds: float) -> float:
        """Check new values inside a batch. Returns how many times as fast it is on repeated ones."""
        backend = self.backends[name]
        if timed_seconds < _BATCHED_SECONDS and not backend.work.inputs.writable:
            backend.require_fresh_answers(self.first, self.new_values, _LEADING_CALLS)
        return backend.gain_on_seen_values(self.new_values, timed_seconds)

    def run_long_batch(self, name: str, calls: int, seconds: float) -> None:
        """Start the device's timers and make these calls, for the driver to hold against its own clock."""
        self.timers, backend = self.device.start_timers(), self.backends[name]
        deadline = perf_counter() + seconds
        with backend.running():
            if not backend.work.inputs.writable:
                time_calls(backend.work.calls(calls))
                return
            while perf_counter() < deadline:  # each call finds its inputs put back
                time_calls(backend.work.calls(1))

    def read_timers(self, name: str) -> list[float]:
        """A step of its own, so that they also count what the batch put off, such as freeing memory."""
        return self.timers()

    def measure_ceilings(self, ceilings: Ceilings, fastest_seconds: float) -> Ceilings:
        traffic, dtype = self.facts.traffic, self.setup.case.dtype
        ceilings.cover(self.device, None if traffic.forward_flops is None else dtype)
        ceilings.recheck(self.device, fastest_seconds, traffic.forward_bytes, traffic.plain_flops, dtype)
        return ceilings

    def identify(self, name: str) -> Row:
        return identity.identify(self.proxy, self.proxy.backends[name])

    def describe_dispatch(self) -> Row:
        """What a plain call gets. This is last, as it loads backends that were not timed."""
        found = {"dispatched": self._chosen(), "bucket": tuning.bucket_of(self.proxy, self.first.args, {})}
        with tuning.untuned():
            found["default_backend"] = self._chosen()
        self.device.synchronize()
        return found

    def _chosen(self) -> str:
        try:
            answers = dict(self.proxy.explain(*self.first.args))
        except (Exception, SystemExit):  # a checker's; its backend's own row says so
            return ""
        return next((name for name, answer in answers.items() if str(answer).startswith(CHOSEN)), "")


def _mutation(changed: set[str], when: str) -> NotTimed:
    reason = f"changes {' and '.join(sorted(changed))} in place, {when}"
    return NotTimed(Status.WRONG, Cause.MUTATES_INPUT, reason)


def _confine_other_threads(cores: set[int]) -> None:
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != threading.get_native_id():
            with contextlib.suppress(OSError):  # it may have ended
                os.sched_setaffinity(int(task.name), cores)
