"""One side of a duel, inside its worker: it checks its backends, and takes a sample when it is asked."""

import contextlib
import gc
import os
import random
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opbench.process.workers import set_phase
from opbench.targets.cases import Case
from opbench.targets.target import Target
from opbench.timing import rows, steady
from opbench.timing.entrant import Entrant
from opbench.timing.gpu_clocks import CannotCapture
from opbench.timing.heat import Lane
from opbench.timing.marks import HARNESS_MARK, INPUTS_MARK
from opbench.timing.options import WITH_BACKWARD, TimingOptions
from opbench.timing.problem import NotTimed, Problem, require_room_for_inputs
from opbench.timing.race import failure_of
from opbench.timing.rig import open_rig
from opbench.timing.rows import Row
from opbench.timing.work import Inputs
from opbench.validation.memory import is_out_of_memory, too_large
from opbench.validation.state import Guard

_WARMS_ITSELF_SECONDS = 0.05
_PADS = 96


@dataclass(frozen=True)
class Refusal:
    """A step's answer when it failed."""

    row: Row
    spoilt: bool  # the process is unfit to time anything more


class Corner:
    """For each case: pose, enter, make_ready, open_clock, measure, pose_afresh, check_again, leave."""

    def __init__(self, target: Target, options: TimingOptions, layout_seed: int) -> None:
        self.proxy, self.options, self.layout = target.load(), options, random.Random(layout_seed)
        self.held = contextlib.ExitStack()
        self.entrants: dict[str, Entrant] = {}
        self.cores = _allowed_cores()

    def do(self, step: str, *args: Any) -> Any:
        set_phase(HARNESS_MARK)
        try:
            return getattr(self, step)(*args)
        except CannotCapture as error:
            return Refusal(rows.failure("skipped", str(error)), error.attempted)
        except BaseException as error:
            row = failure_of(error)
            if row["status"] == "error" and is_out_of_memory(error):
                row = rows.failure("skipped", str(too_large(error)))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # a broken context ends this worker, and not every later case
            return Refusal(row, row["status"] in ("error", "crashed"))

    def pose(self, case: Case, direction: str, backends: int, ask_for_room: bool) -> list[str]:
        """Make the inputs and the right answer. Returns the tensors' shapes, for the other side to match."""
        self.rig = self.held.enter_context(open_rig(case.device, self.options.cache, self.options.threads))
        self.held.enter_context(Guard())
        self.held.enter_context(torch.enable_grad())
        self.case, self.backward = case, direction == WITH_BACKWARD
        self.padding = self._shuffle_heap()
        set_phase(INPUTS_MARK)
        if ask_for_room:
            require_room_for_inputs(self.proxy, case)
        self.problem = Problem(self.proxy, case, self.backward, self.options.seed)
        if ask_for_room:
            self.problem.require_room(case.device, 4 * backends)  # inputs and an answer each, on two sides
        return [f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for t in self.problem.arguments.tensors]

    def _shuffle_heap(self) -> list[bytearray]:
        """Where tensors land moves a time by percents. Otherwise each fork would repeat one side's luck."""
        pads = [bytearray(int(2 ** self.layout.uniform(5, 17))) for _ in range(_PADS)]
        return self.layout.sample(pads, _PADS // 2)

    def enter(self, backend: str) -> None:
        entrant = self.entrants[backend] = Entrant(backend, self.rig)
        inputs = Inputs(self.problem.arguments, self.problem.writable)
        entrant.enter(self.problem, inputs)
        if (spoilt := inputs.spoilt()) and self.proxy.backends[backend].deviations:
            entrant.work.inputs = Inputs(self.problem.arguments, inputs.writable | spoilt)
            entrant.notes["mutates_inputs"] = "it changes an input, which was put back before each call"
        self._require_unspoilt(entrant)

    def _require_unspoilt(self, entrant: Entrant) -> None:
        inputs = entrant.work.inputs
        if names := {inputs.original.name(position, self.problem.names) for position in inputs.spoilt()}:
            changed = " and ".join(sorted(names))
            raise NotTimed("wrong", f"changes {changed} in place, which the op does not declare")

    def make_ready(self, backend: str) -> None:
        for entrant in self.entrants.values():
            entrant.answer = None
        self.entrants[backend].measure_memory()

    def open_clock(self, lane: Lane, core: int | None) -> float:
        """Returns the clock's shortest sample. Both sides are timed on `core`: cores differ in speed."""
        entrant = self.entrants[lane[0]]
        entrant.open_clock(lane[1])
        self.core = core if core in self.cores and len(self.cores) > 1 else None
        if self.core is not None and torch.get_num_threads() <= len(self.cores):
            _confine_other_threads(self.cores - {self.core})
        self.contention = steady.Contention()
        return entrant.watches[lane[1]].shortest_sample

    def measure(self, lane: Lane, calls: int) -> float:
        entrant = self.entrants[lane[0]]
        if self.core is not None:  # go there, but do not pass the confinement on to threads that it starts
            os.sched_setaffinity(0, {self.core})
            os.sched_setaffinity(0, self.cores)
        set_phase(entrant.mark)
        # The other side has had the caches, and on a GPU the context. The first sample wins them back.
        seconds = entrant.watches[lane[1]].measure(calls)
        return seconds if seconds * calls > _WARMS_ITSELF_SECONDS else entrant.watches[lane[1]].measure(calls)

    def close_clock(self, lane: Lane) -> tuple[Row, dict[str, str]]:
        """The row's columns that only this process knows, and its notes."""
        if self.core is not None:
            _confine_other_threads(self.cores)
        entrant = self.entrants[lane[0]]
        self._require_unspoilt(entrant)
        watch = entrant.watches[lane[1]]
        busy = {"busy_cpu": "threads had to wait for a core"} if self.contention.is_high() else {}
        columns = {
            "first_call_us": 1e6 * entrant.first_call_seconds,
            "peak_bytes": entrant.peak_bytes,
            "threads": torch.get_num_threads(),
            "cache": watch.cache,
            "calls_per_sample": watch.calls_in_one,
        }
        return columns, entrant.notes | watch.notes | busy

    def pose_afresh(self) -> None:
        set_phase(INPUTS_MARK)
        self.problem = Problem(self.proxy, self.case, self.backward, self.options.seed + 1, fresh=True)

    def check_again(self, backend: str) -> dict[str, str | None]:
        """Raises if it is wrong on fresh values. Returns what is wrong with each clock's recording."""
        entrant = self.entrants[backend]
        in_place = entrant.work.inputs.refill(self.problem.arguments)
        entrant.check_again(self.problem)
        return {clock: entrant.replay_fault(clock, self.problem) for clock in entrant.watches if in_place}

    def leave(self) -> None:
        self.entrants = {}
        vars(self).pop("problem", None)
        gc.collect(1)  # a caught exception's frames hold tensors
        self.held.close()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the other side needs the card's memory too


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _confine_other_threads(cores: set[int]) -> None:
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != threading.get_native_id():
            with contextlib.suppress(OSError):  # it may have ended
                os.sched_setaffinity(int(task.name), cores)
