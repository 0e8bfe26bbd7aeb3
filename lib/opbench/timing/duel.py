"""Time two revisions of an op against each other, in two live workers that take turns."""

import contextlib
import functools
import os
import random
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch

from opbench.errors import UsageError
from opbench.machine import host
from opbench.process.persistent import LiveWorker
from opbench.process.workers import WorkerDied
from opbench.targets.target import Target
from opbench.timing import rows, statistics
from opbench.timing.corner import Corner, Refusal
from opbench.timing.heat import Lane
from opbench.timing.marks import backend_mark
from opbench.timing.nvml import Conditions, Monitor
from opbench.timing.options import TimingOptions
from opbench.timing.plan import PlannedTiming
from opbench.timing.rows import Row
from opbench.timing.sampling import Samples, StoppingRule, sample

BASE, HEAD = SIDES = ("base", "head")

Match = Mapping[str, PlannedTiming]  # one row, by side. The base may be absent


@dataclass(frozen=True)
class Result:
    match: Match
    rows: dict[str, Row]  # by side
    ratio: statistics.Estimate | None  # head's time over base's, where both were right


def run_duels(
    targets: Mapping[str, Target], matches: Iterable[Match], options: TimingOptions, *, first: bool = True
) -> Generator[Result, None, None]:
    """A result for each match, from fresh workers. Here `options.budget` is for one match.

    Without `first`, the cases are known to fit in memory.
    """
    cases: dict[tuple[str, ...], dict[Lane, Match]] = {}
    for match in matches:
        item = match[HEAD]
        case = (*item.case.key("").values(), item.direction)
        cases.setdefault(case, {})[item.backend, item.clock] = match
    queue = deque(_Heat(lanes, options, first) for lanes in cases.values())
    while queue:
        with contextlib.closing(_Pair(targets, options)) as pair:
            try:
                while queue:
                    yield from queue[0].run(pair)
                    if queue.popleft().alone:
                        break
            except _StartAgain as again:
                if again.apart:
                    queue.extendleft(reversed(queue.popleft().apart()))


class _StartAgain(Exception):
    """Both workers are replaced, so that neither has a history that the other lacks."""

    def __init__(self, *, apart: bool) -> None:
        self.apart = apart


class _Pair:
    """A worker for each side, started on first need. Only one of them is ever awake."""

    def __init__(self, targets: Mapping[str, Target], options: TimingOptions) -> None:
        self.targets, self.options = targets, options
        self.workers: dict[str, LiveWorker] = {}
        self.seed = random.SystemRandom().randrange(1, 2**32)
        self.order = random.Random(self.seed).sample(SIDES, len(SIDES))

    def ask(self, side: str, *request: Any) -> Any:
        for other in self.workers.keys() - {side}:
            self.workers[other].freeze()
        if side not in self.workers:
            with _hash_seed(self.seed):
                arguments = (self.targets[side], self.options, self.seed)
                self.workers[side] = LiveWorker(Corner, *arguments, timeout=self.options.timeout)
        return self.workers[side].call("do", *request)

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            for worker in self.workers.values():
                cleanup.callback(worker.close)


@contextlib.contextmanager
def _hash_seed(seed: int) -> Iterator[None]:
    """Forked workers share their parent's. Spawned ones would each draw their own."""
    if "PYTHONHASHSEED" in os.environ:
        yield
        return
    os.environ["PYTHONHASHSEED"] = str(seed)
    try:
        yield
    finally:
        del os.environ["PYTHONHASHSEED"]


@dataclass
class _Heat:
    """The matches of one case and direction."""

    matches: dict[Lane, Match]
    options: TimingOptions
    first: bool
    alone: bool = False  # split off from a heat whose worker died of no clear cause
    failed: dict[tuple[str, Lane], Row] = field(default_factory=dict)  # outlives a new start

    def apart(self) -> list["_Heat"]:
        return [
            _Heat({lane: match}, self.options, self.first, True, self.failed)
            for lane, match in self.matches.items()
        ]

    def run(self, pair: _Pair) -> list[Result]:
        self.pair = pair
        sides = [side for side in pair.order if self._lanes(side)]
        self._pose(sides)
        for step in ("enter", "make_ready"):
            for side, backend in self._entrants():
                self._ask(side, self._lanes(side, backend), step, backend)
        timed = {lane: self._time(lane) for lane in self.matches}
        self._check_again()
        for side in sides:
            self._ask(side, self._lanes(side), "leave")
        return [self._result(lane, *timed[lane]) for lane in self.matches]

    def _lanes(self, side: str, backend: str | None = None) -> list[Lane]:
        """Those that are still in the running."""
        running = [lane for lane, match in self.matches.items() if side in match]
        return [lane for lane in running if (side, lane) not in self.failed and backend in (None, lane[0])]

    def _entrants(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys((side, lane[0]) for side in self.pair.order for lane in self._lanes(side)))

    def _ask(self, side: str, lanes: list[Lane], *request: Any) -> Any:
        """The answer. A step that fails costs these lanes, and gives None."""
        try:
            answer = self.pair.ask(side, *request)
        except UsageError as error:
            answer = Refusal(rows.failure("error", str(error)), spoilt=True)
        except WorkerDied as death:
            # With no backend running, the damage may be one that another left behind.
            if not (self.alone or any(death.phase == backend_mark(lane[0]) for lane in lanes)):
                raise _StartAgain(apart=True) from None
            status = "skipped" if request[0] == "pose" and "out of memory" in death.summary else death.status
            answer = Refusal(rows.failure(status, death.reason), spoilt=True)
        if not isinstance(answer, Refusal):
            return answer
        self.failed |= {(side, lane): answer.row for lane in lanes}
        if answer.spoilt:
            raise _StartAgain(apart=False)
        return None

    def _pose(self, sides: list[str]) -> None:
        tensors = {}
        for side in sides:
            lanes = self._lanes(side)
            item, backends = self.matches[lanes[0]][side], len(dict(lanes))
            tensors[side] = self._ask(side, lanes, "pose", item.case, item.direction, backends, self.first)
        if None not in (tensors.get(BASE), tensors.get(HEAD)) and tensors[BASE] != tensors[HEAD]:
            before, after = (", ".join(tensors[side]) for side in SIDES)
            row = rows.failure("skipped", f"its inputs differ: {before}, now {after}")
            self.failed |= {(BASE, lane): row for lane in self._lanes(BASE)}

    def _time(self, lane: Lane) -> tuple[Samples, dict[str, Row]]:
        turns, core = {}, _current_core()
        for side in self.pair.order:
            if lane in self._lanes(side):
                shortest = self._ask(side, [lane], "open_clock", lane, core)
                if shortest is not None:
                    turns[side] = _Turn(functools.partial(self._ask, side, [lane], "measure", lane), shortest)
        samples, conditions = _sample(turns, self.options.budget, self.matches[lane][HEAD].case.device)
        measured = {}
        for side in turns:
            closed = self._ask(side, [lane], "close_clock", lane)
            if closed and side in samples.seconds:
                measured[side] = _row(samples, side, conditions, *closed)
        return samples, measured

    def _check_again(self) -> None:
        for side in self.pair.order:
            if self._lanes(side):
                self._ask(side, self._lanes(side), "pose_afresh")
        for side, backend in self._entrants():
            faults = self._ask(side, self._lanes(side, backend), "check_again", backend) or {}
            for clock in filter(faults.get, faults):
                self.failed[side, (backend, clock)] = rows.failure("wrong", f"as a graph: {faults[clock]}")

    def _result(self, lane: Lane, samples: Samples, measured: dict[str, Row]) -> Result:
        found = {side: self.failed.get((side, lane)) or measured[side] for side in self.matches[lane]}
        ratio = None
        if all(side in found and found[side]["status"] == "ok" for side in SIDES):
            ratio = statistics.ratio(samples.seconds[HEAD], samples.seconds[BASE])
        return Result(self.matches[lane], found, ratio)


class _Refused(Exception):
    """The lane's failure is already recorded."""


@dataclass
class _Turn:
    """A worker as a source for the sampling loop."""

    ask: functools.partial[float | None]
    shortest_sample: float

    def measure(self, calls: int) -> float:
        if (seconds := self.ask(calls)) is None:
            raise _Refused
        return seconds


class _PairMonitor(Monitor):
    def __init__(self, device: str) -> None:
        # Without making the card current, which would give this process a context on it.
        uuid = str(torch.cuda.get_device_properties(device).uuid)
        super().__init__(host.nvml(), uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}")

    def _other_processes(self) -> int:
        # It has left out one process as this one, which holds no context. The second worker is no stranger.
        return max(0, super()._other_processes() - 1)


def _sample(turns: Mapping[str, _Turn], budget: float, device: str) -> tuple[Samples, Conditions]:
    def drop(side: str, error: BaseException) -> None:
        if not isinstance(error, _Refused):
            raise error

    rule = StoppingRule(budget, baseline=BASE)
    if device == "cpu":
        return sample(turns, rule, on_failure=drop), Conditions()
    monitor = _PairMonitor(device)
    samples = sample(turns, rule, after_round=monitor.read, on_failure=drop)
    return samples, monitor.screen(samples)


def _row(samples: Samples, side: str, conditions: Conditions, columns: Row, notes: dict[str, str]) -> Row:
    sampling = {
        "calls_per_sample": samples.calls[side] * columns["calls_per_sample"],
        "sm_clock_mhz": conditions.sm_clock_mhz,
        "dropped_samples": conditions.dropped_rounds,
    }
    return rows.latency(samples.seconds[side]) | rows.remarks(notes | conditions.notes) | columns | sampling


def _current_core() -> int | None:
    """The scheduler found this one free."""
    process = psutil.Process()
    return process.cpu_num() if hasattr(process, "cpu_num") else None
