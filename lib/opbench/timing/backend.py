"""One backend on one case: its first call, its stopwatches, and the checks that its calls did the work."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch import Tensor

from opbench.dispatch import Declined
from opbench.process.workers import set_phase
from opbench.statuses import Cause, Status
from opbench.targets.arguments import Arguments, same_bits
from opbench.targets.objects import held_tensors, map_held
from opbench.tensors import is_dense
from opbench.timing.clocks import Stopwatch, Thunk, time_calls
from opbench.timing.devices import CpuDevice
from opbench.timing.native import native_only
from opbench.timing.new_values import NewValues, Values
from opbench.timing.phases import HARNESS_PHASE, backend_phase
from opbench.timing.reference import NotTimed, ReferenceRun
from opbench.timing.work import BATCH_BYTES, Inputs, copy_for_autograd
from opbench.validation import state

Results = list[tuple[Any, Arguments]]  # of a batch's calls, each with the arguments that it left

_MOST_JUDGED = 4  # different results of one batch
_SLOWER_ON_NEW = 1.1
_SLOWER_SECONDS = 5e-7
_PAIRS_SLOWER, _PAIRS_ALIKE = 16, 5  # the count that is reached first decides
_SHORT_SECONDS = 0.005
_MUCH_FASTER = 1.3
_MOST_REPEATS = 32


class TimedBackend:
    def __init__(self, name: str, device: CpuDevice) -> None:
        self.name, self.device = name, device
        self.watches: dict[str, Stopwatch] = {}
        self.notes: dict[str, str] = {}  # flag -> what it means for this backend's rows
        self.first_call_seconds = 0.0
        self.peak_bytes: int | None = None
        self.takes_new_values = True
        # Held until every backend has been checked: another's `torch.empty` would be handed a right answer.
        self.first_result: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Blame this backend if the process dies meanwhile, or if a process-wide setting changes."""
        self.device.synchronize()
        set_phase(backend_phase(self.name))
        with state.Guard() as guard:
            yield
            self.device.synchronize()
        set_phase(HARNESS_PHASE)
        # The others would be timed under the changed setting. Drawing random numbers slows nobody.
        if changed := [name for name in guard.changed if "random" not in name]:
            reason = f"changes {' and '.join(changed)} for the whole process"
            raise NotTimed(Status.WRONG, Cause.CHANGES_STATE, reason)

    def load_and_check(self, reference: ReferenceRun, inputs: Inputs) -> None:
        """Load the backend and make its first call. Raises unless that was native and right."""
        backend = reference.proxy.backends[self.name]
        set_phase(backend_phase(self.name))
        start = perf_counter()
        if (kernel := backend.resolve()) is None:  # where a C++ or CUDA kernel is built
            raise NotTimed(Status.SKIPPED, backend.runner.cause, f"unavailable: {backend.failure}")
        if reason := backend.declines(inputs.copies[0].args[:-1], {}):
            raise Declined(reason)
        loading = perf_counter() - start
        self.work = reference.work(kernel, inputs)
        seconds: list[float] = []

        def call() -> None:
            with native_only(self.device.name):
                seconds.append(self._time_one_call())

        self._require_right(reference, call, "before timing")
        self.first_call_seconds = loading + seconds[0]

    def _time_one_call(self, write_values: Thunk | None = None) -> float:
        batch = self.work.calls(1)
        if write_values:
            write_values()
        self.device.synchronize()  # the inputs are still being written, and it may use another stream
        return time_calls(batch, self.device.synchronize)

    def measure_memory(self) -> None:
        (call,) = self.work.calls(1)
        with self.running():
            self.peak_bytes = self.device.peak_bytes(call)

    def check_batch(self, reference: ReferenceRun, clock: str, calls: int, when: str) -> None:
        """Run a batch as a timed one is run, and raise unless each call's result is right.

        All results are kept, so that no call is handed memory that holds the last one's answer.
        """
        calls = min(calls, max(2, BATCH_BYTES // max(reference.output_bytes + reference.gradient_bytes, 1)))
        if reference.is_random:  # only one call can draw the reference's numbers
            self._require_right(reference, self._time_one_call, when)
        else:
            self._require_right(reference, lambda: self.watches[clock].measure(calls), when)
        self.first_result = None

    def replay_fault(self, reference: ReferenceRun, clock: str) -> str | None:
        """What is wrong with the result of the CUDA graph that this clock times."""
        with self.running():
            result = self.watches[clock].replay()
        return reference.fault(self.work.split(result), self.work.inputs.copies[0], tf32="tf32" in self.notes)

    def _require_right(self, reference: ReferenceRun, run: Callable[[], Any], when: str) -> None:
        """Raise unless the calls that `run` makes are right.

        A library may pick TF32 where PyTorch's switches allow it. Then the results must be roughly right,
        and right with the switches off. A kernel that uses TF32 whatever they say fails the second.
        """
        results = self._recorded(run)
        fault = self._fault(reference, results)
        may_use_tf32 = self.device.name != "cpu" and state.tf32_is_allowed()
        if fault and may_use_tf32 and not self._fault(reference, results, tf32=True):
            with state.tf32(self.device.name, allowed=False):
                fault = self._fault(reference, self._recorded(run))
            self.notes["tf32"] = "it was timed in TF32, which PyTorch's switches allow, and is right without"
        if fault:
            raise NotTimed(Status.WRONG, Cause.WRONG_RESULT, f"{when}: {fault}")

    def _recorded(self, run: Callable[[], Any]) -> Results:
        with self.running(), self.work.recording() as results:
            run()
            self.first_result, arguments = results.pop()
            # At once: a thread that is still filling the output must not get to finish off the clock.
            last = _snapshot(self.first_result), arguments
            return [last, *(each for each in random.sample(results, len(results)) if _is_readable(each[0]))]

    def _fault(self, reference: ReferenceRun, results: Results, *, tf32: bool = False) -> str | None:
        judged: list[list[Tensor]] = []
        for result, arguments in results:
            written = arguments.now(sorted(self.work.inputs.writable))
            tensors = held_tensors((result, written))
            if len(judged) < _MOST_JUDGED and not any(_are_same(tensors, other) for other in judged):
                if fault := reference.fault(self.work.split(result), arguments, tf32=tf32):
                    return fault
                judged.append(tensors)
        return None

    def gain_on_seen_values(self, new_values: NewValues, timed_seconds: float) -> float:
        """How many times as fast it is on the values of its last calls as on new ones. 1 if it is not."""
        gains: list[float] = []
        start, values, alike = perf_counter(), new_values.draw(), 0
        with self._on_new_values(new_values):
            (new,) = self._seconds_on(new_values, [values])
            if _SHORT_SECONDS < new < _SLOWER_ON_NEW * timed_seconds:
                return 1.0
            repeats = 2 if new < _SHORT_SECONDS else 1
            while alike < _PAIRS_ALIKE and len(gains) < _PAIRS_SLOWER:
                seen, values = values, new_values.draw()
                *_, old, new = self._seconds_on(new_values, [*[seen] * repeats, values])
                if new > _SLOWER_ON_NEW * old + _SLOWER_SECONDS:
                    gains.append(new / old)
                elif old > _MUCH_FASTER * timed_seconds and repeats < _MOST_REPEATS and repeats * old < 1:
                    repeats *= 2  # it may keep only the answers that it is often asked for
                else:
                    alike += 1
                elapsed = perf_counter() - start  # slow calls are steadier, and get fewer pairs
                if (alike > len(gains) and elapsed > 0.1) or (len(gains) >= 4 and not alike and elapsed > 2):
                    break
        return statistics.median(gains) if alike < min(len(gains), _PAIRS_ALIKE) else 1.0

    def _seconds_on(self, new_values: NewValues, sequence: list[Values]) -> list[float]:
        writers = [new_values.writer(self.work.inputs.copies[0], values) for values in sequence]
        with self._may_reject():
            return [self._time_one_call(write) for write in writers]

    def require_fresh_answers(self, reference: ReferenceRun, new_values: NewValues, leading: int = 0) -> None:
        """Raise if new values get its last result, or a wrong one only straight after `leading` calls."""
        if reference.is_random:
            return
        with self._on_new_values(new_values):
            alone = self._answer_on(new_values, new_values.draw(), 0)
            for _ in range(2 if leading else 1):
                last, values = alone, new_values.draw()
                result = self._answer_on(new_values, values, leading)
                alone = self._answer_on(new_values, values, 0) if leading else result
                if _are_same(result, last):  # the reference's may not have changed either
                    when = "it repeats its last result when its inputs change between two calls"
                elif not (_are_same(result, alone) or self._fault_on(reference, new_values, values, alone)):
                    when = "inside a timed batch"
                else:
                    continue
                if fault := self._fault_on(reference, new_values, values, result):
                    raise NotTimed(Status.WRONG, Cause.WRONG_RESULT, f"{when}: {fault}")

    def _answer_on(self, new_values: NewValues, values: Values, leading: int) -> Any:
        """The result on `values`, straight after `leading` calls whose results are dropped."""
        write, wait = new_values.writer(self.work.inputs.copies[0], values), self.device.synchronize
        batch = self.work.calls(leading)
        with self._may_reject(), self.work.recording() as results:
            time_calls([wait, *batch, wait, write, wait, *self.work.calls(1)], wait)
            return _snapshot(results[0][0])

    @contextlib.contextmanager
    def _on_new_values(self, new_values: NewValues) -> Iterator[None]:
        """Put the usual values back afterwards. A backend that rejects the new ones ends the block."""
        try:
            yield
        except _Rejected:
            self.takes_new_values = False
        finally:
            new_values.writer(self.work.inputs.copies[0], new_values.usual)()

    @contextlib.contextmanager
    def _may_reject(self) -> Iterator[None]:
        with self.running():
            try:
                yield
            except Exception as error:
                raise _Rejected from error

    def _fault_on(
        self, reference: ReferenceRun, new_values: NewValues, values: Values, result: Any
    ) -> str | None:
        changed = copy_for_autograd(reference.arguments)
        new_values.writer(changed, values)()
        try:
            answer, expected = self.work.split(result), reference.expected_on(changed)
            return reference.fault(
                answer, self.work.inputs.copies[0], tf32="tf32" in self.notes, expected=expected
            )
        except NotTimed:  # the reference rejects these values
            return None


class _Rejected(Exception):
    """The backend raised on values that the factory did not make, as a guard of its own may."""


def _snapshot(result: Any) -> Any:
    return map_held(lambda t: t.detach().clone() if type(t) is Tensor else t, result)


def _is_readable(result: Any) -> bool:
    """A function that `torch.compile` runs as a CUDA graph takes back its outputs at its next call."""
    try:
        for tensor in filter(is_dense, held_tensors(result)):
            tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _are_same(result: Any, other: Any) -> bool:
    these, those = held_tensors(result), held_tensors(other)
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and all(type(a) is type(b) and same_bits(a, b) for a, b in pairs)
