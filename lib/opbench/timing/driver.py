"""Drive the engines through each case: check, take interleaved samples, check again, and assign any blame.

This runs outside the workers, so a backend's crash or hang costs its own rows, and its clock is not ours.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from opbench.dispatch import REFERENCE
from opbench.machine import host
from opbench.process.workers import WorkerDied
from opbench.statuses import Cause, Status
from opbench.targets.deaths import PLAIN, Deaths, failure_of
from opbench.targets.op_failures import IN_FACTORY, IN_REFERENCE
from opbench.targets.target import Target
from opbench.timing import rows
from opbench.timing.devices import sample_on
from opbench.timing.engine import Failure
from opbench.timing.groups import Entry, Group
from opbench.timing.nvml import Conditions
from opbench.timing.options import FORWARD, TimingOptions
from opbench.timing.phases import backend_phase
from opbench.timing.rows import Row
from opbench.timing.sides import BASE, HEAD, Sides
from opbench.timing.timed_case import CaseSetup, ClosedClock, SharedInputsChanged

_LONG_BATCH_SECONDS = [0.005 * 2**doubling for doubling in range(9)]  # until a late answer cannot matter
_CLOCK_TOLERANCE = 0.05
_REMEMBERING_GAIN = 2  # times the reference's: a sort gains too, as the CPU learns its branches
_REMEMBERS = {"remembers_inputs": "it is much faster on values that it has seen before"}


def time_groups(
    targets: Mapping[str, Target],
    groups: Iterable[Group],
    options: TimingOptions,
    *,
    together: bool,
    shuffled: bool = False,
    annotate: Callable[[Sides, Group, dict[Entry, Row]], None] | None = None,
) -> Generator[tuple[Group, dict[Entry, Row]], None, None]:
    """Each group, with the measured columns of its rows.

    With `together`, all backends take turns within one `options.budget`. Without it each backend has that
    budget, in which its two sides take turns. `annotate` may add to the rows while the case is loaded.
    For `shuffled`, see `Sides`.
    """
    groups = list(groups)
    deaths = {side: _deaths(side, target, groups, options) for side, target in targets.items()}
    with contextlib.closing(Sides(targets, options, shuffled)) as sides:
        for whole in groups:
            found: dict[Entry, Row] = {}
            parts = deque([whole])
            while parts:
                group = parts[0]
                try:
                    measured = _Attempt(group, sides, options, together, deaths).run()
                except _TryAgain as again:
                    sides.restart() if again.new_workers else sides.release_case()
                    if again.apart:
                        parts.extendleft(reversed(parts.popleft().by_backend()))
                    continue
                if annotate:
                    annotate(sides, group, measured)
                sides.restart() if group.suspect or group.slows_wall_clock else sides.release_case()
                found |= {entry: measured[entry] for entry in parts.popleft().wanted}
            yield whole, {entry: found[entry] for entry in whole.wanted}


def _deaths(side: str, target: Target, groups: list[Group], options: TimingOptions) -> Deaths:
    own = [group for group in groups if group.running(side)]
    deaths = Deaths(target, [group.cases[side].shape for group in own])
    if own and options.isolate:
        deaths.try_first_case(own[0].cases[side], PLAIN, options.timeout)
    return deaths


@dataclass
class _TryAgain(Exception):
    new_workers: bool
    apart: bool = False  # each backend in workers of its own, to find out which of them kills one


class _Dropped(Exception):
    """A source has failed, and that is recorded."""


@dataclass
class _RemoteSource:
    """A backend in a worker, as a source for the sampling loop."""

    ask: Callable[[int], float | None]
    shortest_sample: float

    def measure(self, calls: int) -> float:
        if (seconds := self.ask(calls)) is None:
            raise _Dropped
        return seconds


@dataclass
class _Attempt:
    group: Group
    sides: Sides
    options: TimingOptions
    together: bool
    deaths: Mapping[str, Deaths]  # by side

    def run(self) -> dict[Entry, Row]:
        group = self.group
        self._load_case()
        for side, backend in self._backends():
            if (seconds := self._ask(side, backend, "first_call")) is not None:
                group.first_calls.setdefault((side, backend), seconds)  # a later attempt's may be warm
        for side, backend in self._backends():
            self._ask(side, backend, "prepare")
        measured = self._time_all(new_values=False)
        gains = {}
        for side, backend in self._backends():
            fastest = min(measured[entry]["median_us"] for entry in group.running(side, backend))
            gains[side, backend] = self._ask(side, backend, "try_new_values", fastest / 1e6) or 1.0
        if any(gain > 1 for gain in gains.values()):
            measured = self._time_all(new_values=True)
        for entry, row in measured.items():
            if gains.get(entry[:2], 1) > _REMEMBERING_GAIN * gains.get((entry.side, REFERENCE), 1):
                row |= rows.remarks(_REMEMBERS, row)
        if self.options.isolate and not group.cases[HEAD].virtual:
            for side, backend in self._backends():
                slowest = max(measured[entry]["median_us"] for entry in group.running(side, backend))
                self._check_clock(side, backend, slowest / 1e6)
        return {entry: measured[entry] for entry in group.running()} | group.failures

    def _backends(self) -> Generator[tuple[str, str], None, None]:
        """Each side's backends, for as long as they have not failed."""
        for side in self.sides.order:
            for backend in dict.fromkeys(entry.backend for entry in self.group.running(side)):
                if self.group.running(side, backend):
                    yield side, backend

    def _load_case(self) -> None:
        group, facts = self.group, self.sides.facts
        kind = PLAIN if group.direction == FORWARD else group.direction
        for side, deaths in self.deaths.items():
            self._skip_known_failures(side, deaths, kind)
        for side in self.sides.order:
            if not (entries := group.running(side)):
                continue
            case, deaths = group.cases[side], self.deaths[side]
            backends, threads = len({e.backend for e in entries}), group.fewer_threads or self.options.threads
            setup = CaseSetup(case, group.direction, backends, threads, group.share_inputs, group.check_room)
            try:
                answer = self.sides.load_case(side, setup)
            except WorkerDied as death:
                if not self.sides.are_fresh:  # an earlier case's backend may have left damage behind
                    raise _TryAgain(new_workers=True) from None
                if deaths.ends_op(case, PLAIN, death):  # in whichever direction it was first asked for
                    raise _TryAgain(new_workers=True) from None
                deaths.remember(case, kind, death)
                answer = Failure(_died_loading(death), needs_new_worker=True)
            if isinstance(answer, Failure):
                self._record(entries, answer)
            else:
                deaths.answered(case, kind)
        if len(facts) > 1 and facts[BASE].tensors != facts[HEAD].tensors:
            before, after = (", ".join(facts[side].tensors) for side in (BASE, HEAD))
            row = rows.failure(
                Status.SKIPPED, Cause.INPUTS_DIFFER, f"its inputs differ: {before}, now {after}"
            )
            self._record(group.running(BASE), Failure(row))

    def _skip_known_failures(self, side: str, deaths: Deaths, kind: str) -> None:
        """Settle the rows that would only repeat a failure of the op. The base is not timed for itself."""
        group, state = self.group, deaths.target.state
        if not (entries := group.running(side)):
            return
        if state.failure:
            wanted = [entry for entry in entries if entry in group.wanted]
            settled = state.remaining_rows([entry.backend for entry in wanted])
            group.failures |= dict.fromkeys(
                group.running() if side == HEAD else entries, state.failure.skip()
            )
            group.failures |= zip(wanted, settled, strict=True)
        elif failure := deaths.expected(group.cases[side], kind):
            self._record(entries, Failure(failure.skip()))

    def _ask(self, side: str, backend: str, step: str, *args: Any) -> Any:
        """The answer to a step for this backend. One that fails is recorded, and gives None."""
        entries = self.group.running(side, backend)
        try:
            answer = self.sides.step(side, step, backend, *args)
        except WorkerDied as death:
            is_its_own = backend != REFERENCE and death.phase == backend_phase(backend)
            if not (is_its_own or self.group.suspect):
                raise _TryAgain(new_workers=True, apart=True) from None
            entries = self.group.running(side, self.group.suspect or backend) or entries
            answer = Failure(rows.failure(death.status, death.cause, death.reason), needs_new_worker=True)
        if isinstance(answer, SharedInputsChanged):
            self.group.share_inputs = False
            raise _TryAgain(new_workers=False)
        if not isinstance(answer, Failure):
            return answer
        self._record([e for e in entries if not answer.only_this_clock or e.clock == args[0]], answer)
        return None

    def _record(self, entries: list[Entry], failure: Failure) -> None:
        self.group.failures |= dict.fromkeys(entries, failure.row)
        if failure.needs_new_worker:
            raise _TryAgain(new_workers=True)

    def _time_all(self, *, new_values: bool) -> dict[Entry, Row]:
        samplings: dict[tuple[str, ...], list[Entry]] = {}
        for entry in self.group.running():
            samplings.setdefault((entry.clock, "" if self.together else entry.backend), []).append(entry)
        return {
            e: row for entries in samplings.values() for e, row in self._time(entries, new_values).items()
        }

    def _time(self, entries: list[Entry], new_values: bool) -> dict[Entry, Row]:
        """Sample these entries, all of one clock, against each other."""
        core = host.current_core() if self.sides.are_paired else None
        sources = {}
        for entry in entries:
            ask = functools.partial(self._ask, entry.side, entry.backend)
            if entry not in self.group.running():
                continue
            if (shortest := ask("open_clock", entry.clock, core, new_values)) is not None:
                sources[entry] = _RemoteSource(functools.partial(ask, "measure", entry.clock), shortest)
        if not sources:
            return {}
        baselines = [e for e in sources if (e.backend == REFERENCE if self.together else e.side == BASE)]
        samples, conditions = sample_on(
            self.sides.facts[next(iter(sources)).side].gpu_uuid,
            sources,
            self.options.budget,
            next(iter(baselines), None),
            seed=None if self.sides.are_paired else self.options.seed,
            own_processes={worker.pid for worker in self.sides.workers.values()},
            drops=_Dropped,
        )
        measured = {}
        for entry, seconds in samples.seconds.items():
            closing = ("close_clock", entry.clock, samples.calls[entry], samples.rounds)
            if closed := self._ask(entry.side, entry.backend, *closing):
                self._try_fewer_threads(closed)
                measured[entry] = self._row(entry, seconds, closed, conditions)
        return measured

    def _try_fewer_threads(self, closed: ClosedClock) -> None:
        """Threads stall at every barrier when other processes hold their cores. A given count is kept."""
        threads = closed.columns["threads"]
        if closed.columns["disturbed"] and closed.others_use_cpu and threads > 1 and not self.options.threads:
            self.group.fewer_threads = threads // 2
            raise _TryAgain(new_workers=False)

    def _row(self, entry: Entry, seconds: list[float], closed: ClosedClock, conditions: Conditions) -> Row:
        notes = closed.notes | conditions.notes
        if threads := self.group.fewer_threads:
            notes["fewer_threads"] = f"the CPU was busy, so it was timed with threads={threads}"
        context = {
            "first_call_us": 1e6 * self.group.first_calls[entry.side, entry.backend],
            "sm_clock_mhz": conditions.sm_clock_mhz,
            "dropped_samples": conditions.dropped_rounds,
        }
        return rows.latency(seconds) | rows.remarks(notes) | closed.columns | context

    def _check_clock(self, side: str, backend: str, seconds_a_call: float) -> None:
        """Time a long batch both in the worker and from here. If they disagree, its clock was replaced."""
        for seconds in _LONG_BATCH_SECONDS:
            calls = max(1, round(seconds / max(seconds_a_call, 1e-7)))
            start = perf_counter()
            self._ask(side, backend, "run_long_batch", calls, seconds)
            inside = self.group.running(side, backend) and self._ask(side, backend, "read_timers")
            outside = perf_counter() - start
            if not inside or all(abs(reading / outside - 1) < _CLOCK_TOLERANCE for reading in inside):
                return
            seconds_a_call = outside / calls
        worst = max(inside, key=lambda reading: abs(reading - outside))
        reason = f"its process's clock read {worst:.3g} s for calls that took {outside:.3g} s from outside"
        row = rows.failure(Status.WRONG, Cause.REPLACES_CLOCK, reason)
        self._record(self.group.running(side, backend), Failure(row))


def _died_loading(death: WorkerDied) -> Row:
    if death.cause == Cause.OUT_OF_MEMORY:
        return rows.failure(Status.SKIPPED, death.cause, f"too large for memory: {death.summary}")
    if death.phase in (IN_FACTORY, IN_REFERENCE) and death.cause in (Cause.CRASH, Cause.TIMEOUT):
        return rows.failure(death.status, Cause.REFERENCE_CRASH, failure_of(death).reason)
    return rows.failure(death.status, death.cause, f"while the case was prepared: {death.reason}")
