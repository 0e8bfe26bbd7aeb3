"""One backend in a heat: its first call, the checks on its answers, and its stopwatches."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opbench.dispatch import Declined
from opbench.process.workers import set_phase
from opbench.tensors import map_tensors
from opbench.timing.clocks import Stopwatch
from opbench.timing.marks import HARNESS_MARK, backend_mark
from opbench.timing.native import native_only
from opbench.timing.problem import NotTimed, Problem
from opbench.timing.rig import Rig
from opbench.timing.work import Inputs
from opbench.validation import state


class Entrant:
    def __init__(self, name: str, rig: Rig) -> None:
        self.name, self.rig, self.mark = name, rig, backend_mark(name)
        self.watches: dict[str, Stopwatch] = {}
        self.notes: dict[str, str] = {}
        self.first_call_seconds = 0.0
        self.peak_bytes: int | None = None
        # Held until its rivals have been checked: their `torch.empty` would be handed a right answer.
        self.answer: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """If the process dies in here, this backend is to blame."""
        set_phase(self.mark)
        yield
        self.rig.synchronize()
        set_phase(HARNESS_MARK)

    def enter(self, problem: Problem, inputs: Inputs) -> None:
        """Load the backend and make its first call. Raises unless that was native and right."""
        backend = problem.proxy.backends[self.name]
        start = time.perf_counter()
        with self.running():
            if (kernel := backend.resolve()) is None:
                raise NotTimed("skipped", f"unavailable: {backend.failure}")
            if reason := backend.declines(inputs.copies[0].args, {}):
                raise Declined(reason)
        loading = time.perf_counter() - start  # where a C++ or CUDA kernel is built
        self.work = problem.work(kernel, inputs)
        self.first_call_seconds = loading + self._checked_call(problem, "before timing")

    def measure_memory(self) -> None:
        (call,) = self.work.calls(1)
        with self.running():
            self.peak_bytes = self.rig.peak_bytes(call)

    def open_clock(self, clock: str) -> None:
        with self.running():
            self.watches[clock] = self.rig.open_clock(clock, self.work)

    def check_again(self, problem: Problem) -> None:
        """One more call like the timed ones, on the values of `problem`, which its inputs now hold."""
        self.work = problem.work(self.work.kernel, self.work.inputs)
        self._checked_call(problem, "after timing, on fresh values")

    def replay_fault(self, clock: str, problem: Problem) -> str | None:
        """What is wrong with the answer of the recording that this clock timed, if it timed one."""
        with self.running():
            answer = self.watches[clock].replay()
        return None if answer is None else self._fault(problem, answer, tf32="tf32" in self.notes)

    def _checked_call(self, problem: Problem, when: str) -> float:
        """The seconds that it took. Raises unless its answer is right.

        A library may pick TF32 where PyTorch's switches allow it. Then the answer must be roughly right,
        and right with the switches off. A kernel that uses TF32 whatever they say fails the second.
        """
        seconds, answer = self._call()
        fault = self._fault(problem, answer)
        may_use_tf32 = self.rig.device != "cpu" and state.tf32_is_allowed()
        if fault and may_use_tf32 and not self._fault(problem, answer, tf32=True):
            with state.tf32(self.rig.device, allowed=False):
                fault = self._fault(problem, self._call()[1])
            self.notes["tf32"] = "it was timed in TF32, which PyTorch's switches allow, and is right without"
        if fault:
            raise NotTimed("wrong", f"{when}: {fault}")
        return seconds

    def _call(self) -> tuple[float, Any]:
        """The seconds that one call took, and a copy of its answer."""
        (call,) = self.work.calls(1)
        self.rig.synchronize()  # the inputs are still being written, and the backend may use another stream
        with self.running(), state.Guard() as guard, native_only(self.rig.device):
            start = time.perf_counter()
            self.answer = call()
            self.rig.synchronize()
            seconds = time.perf_counter() - start
            # At once: a thread that is still filling the output must not get to finish off the clock.
            answer = map_tensors(lambda t: t.detach().clone() if type(t) is torch.Tensor else t, self.answer)
        # Its rivals would be timed under the changed setting. Drawing random numbers slows nobody.
        if changed := [name for name in guard.changed if "random" not in name]:
            raise NotTimed("wrong", f"changes {' and '.join(changed)} for the whole process")
        return seconds, answer

    def _fault(self, problem: Problem, answer: Any, *, tf32: bool = False) -> str | None:
        return problem.fault(*self.work.split(answer), self.work.inputs.copies[0].args, tf32=tf32)


@dataclass
class Marked:
    """A stopwatch that says whose turn it is, outside the clock."""

    watch: Stopwatch
    label: str

    def __post_init__(self) -> None:
        self.shortest_sample = self.watch.shortest_sample

    def measure(self, calls: int) -> float:
        set_phase(self.label)
        return self.watch.measure(calls)
