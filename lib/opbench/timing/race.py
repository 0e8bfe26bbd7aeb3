"""Run one heat in this process: check each backend, time those that are right, and check them again."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opbench.dispatch import REFERENCE, Declined, OpsProxy, tuning
from opbench.dispatch.choice import CHOSEN
from opbench.dispatch.fingerprints import fingerprint
from opbench.errors import describe_error
from opbench.process.workers import set_phase
from opbench.timing import baselines, rows, statistics
from opbench.timing.ceilings import Ceilings
from opbench.timing.entrant import Entrant, Marked
from opbench.timing.gpu_clocks import CannotCapture
from opbench.timing.heat import Heat, Lane
from opbench.timing.marks import DISPATCH_MARK, HARNESS_MARK, INPUTS_MARK
from opbench.timing.nvml import Conditions
from opbench.timing.options import WITH_BACKWARD, TimingOptions
from opbench.timing.problem import NotTimed, Problem, Traffic, require_room_for_inputs
from opbench.timing.rig import Rig
from opbench.timing.rows import Row
from opbench.timing.sampling import Samples
from opbench.timing.work import Inputs
from opbench.validation.memory import allocation_failed, is_out_of_memory, too_large
from opbench.validation.state import Guard


@dataclass
class ProcessSpoilt(Exception):
    """These lanes failed in a way that leaves the process unfit to time the others."""

    lanes: list[Lane]
    row: Row


class _InputsSpoilt(Exception):
    """Some backend began to change the shared inputs after its first call."""


def run_heat(
    proxy: OpsProxy, heat: Heat, options: TimingOptions, rig: Rig, ceilings: Ceilings
) -> dict[Lane, Row]:
    """The measured columns of every lane."""
    race = functools.partial(_Race, proxy, heat, options, rig, {})
    try:
        with Guard(), torch.enable_grad():
            with contextlib.suppress(_InputsSpoilt):
                return race(share_inputs=True).run(ceilings)
            return race(share_inputs=False).run(ceilings)
    except NotTimed as refusal:
        row = rows.failure(refusal.status, refusal.reason)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        row = rows.failure("skipped", str(too_large(error)))
    rig.synchronize()  # a reference that broke the device must end this worker, not fail every later case
    return dict.fromkeys(heat.lanes, row)


@dataclass
class _Race:
    proxy: OpsProxy
    heat: Heat
    options: TimingOptions
    rig: Rig
    first_calls: dict[str, float]  # outlives a race that is run again, whose first calls are warm
    share_inputs: bool

    def __post_init__(self) -> None:
        self.entrants = {name: Entrant(name, self.rig) for name in self.heat.backends}
        self.dropped: list[Entrant] = []  # their answers stay allocated like everyone's
        self.inputs: list[Inputs] = []
        self.failures: dict[Lane, Row] = {}

    def run(self, ceilings: Ceilings) -> dict[Lane, Row]:
        traffic = self._check_before()
        results = {clock: self._time(clock) for clock in self.heat.clocks}
        self._require_unspoilt()
        if self.entrants:
            self._check_after()
            self._require_unspoilt()
        timed = [lane for lane in self.heat.lanes if lane not in self.failures]
        if series := [results[clock][0].seconds[name] for name, clock in timed]:
            self._measure_ceilings(ceilings, traffic, series)
        measured = {lane: self._row(lane, *results[lane[1]], traffic, ceilings) for lane in timed}
        measured = baselines.of_heat(measured, self.options.margin)
        shared = self._about_dispatch() if self.heat.asks_dispatch else {}
        return {lane: row | shared for lane, row in (self.failures | measured).items()}

    def _about_dispatch(self) -> Row:
        """Asked last: it loads backends that are not in the heat."""
        set_phase(DISPATCH_MARK)
        args = tuple(self.inputs[0].original.args)
        found = {"dispatched": self._chosen(args), "bucket": tuning.bucket_of(self.proxy, args, {})}
        with tuning.untuned():
            found["default_backend"] = self._chosen(args)
        self.rig.synchronize()
        set_phase(HARNESS_MARK)
        return found

    def _chosen(self, args: tuple[object, ...]) -> str:
        try:
            answers = dict(self.proxy.explain(*args))
        except (Exception, SystemExit):  # a checker's; its backend's own row says so
            return ""
        return next((name for name, answer in answers.items() if str(answer).startswith(CHOSEN)), "")

    def _measure_ceilings(self, ceilings: Ceilings, traffic: Traffic, series: list[list[float]]) -> None:
        dtype, fastest = self.heat.case.dtype, min(statistics.median(seconds).value for seconds in series)
        ceilings.cover(self.rig, None if traffic.forward_flops is None else dtype)
        ceilings.question(self.rig, fastest, traffic.forward_bytes, traffic.plain_flops, dtype)

    def _problem(self, seed: int) -> Problem:
        set_phase(INPUTS_MARK)
        backward, fresh = self.heat.direction == WITH_BACKWARD, seed != self.options.seed
        problem = Problem(self.proxy, self.heat.case, backward, seed, fresh)
        set_phase(HARNESS_MARK)
        return problem

    def _check_before(self) -> Traffic:
        set_phase(INPUTS_MARK)
        require_room_for_inputs(self.proxy, self.heat.case)
        problem = self._problem(self.options.seed)
        problem.require_room(self.heat.case.device, len(self.entrants))
        self.names, traffic = problem.names, problem.traffic()
        for entrant in list(self.entrants.values()):
            if not (self.share_inputs and self.inputs):
                self.inputs.append(Inputs(problem.arguments, problem.writable))
            self._enter(entrant, problem, self.inputs[0 if self.share_inputs else -1])
        for entrant in [*self.entrants.values(), *self.dropped]:
            entrant.answer = None
        for entrant in list(self.entrants.values()):
            with self._costing_only(entrant):
                entrant.measure_memory()
        return traffic

    def _enter(self, entrant: Entrant, problem: Problem, inputs: Inputs) -> None:
        with self._costing_only(entrant):
            entrant.enter(problem, inputs)
            self.first_calls.setdefault(entrant.name, entrant.first_call_seconds)
        if not (spoilt := inputs.spoilt()):
            return
        inputs.renew()
        if entrant.name not in self.entrants:
            return
        changed = self._names_of(spoilt, inputs)
        if self.proxy.backends[entrant.name].deviations:  # it has owned up to differing from the reference
            entrant.work.inputs = Inputs(problem.arguments, inputs.writable | spoilt)
            self.inputs.append(entrant.work.inputs)
            entrant.notes["mutates_inputs"] = f"it changes {changed}, which was put back before each call"
        else:
            reason = f"changes {changed} in place, which the op does not declare"
            self._drop(entrant, NotTimed("wrong", reason))

    def _names_of(self, positions: set[int], inputs: Inputs) -> str:
        return " and ".join(dict.fromkeys(inputs.original.name(i, self.names) for i in sorted(positions)))

    def _time(self, clock: str) -> tuple[Samples, Conditions]:
        sources = {}
        for name, entrant in list(self.entrants.items()):
            if (name, clock) in self.heat.lanes:
                with self._costing_only(entrant):
                    self._open_clock(entrant, clock)
                if name in self.entrants and clock in entrant.watches:
                    sources[name] = Marked(entrant.watches[clock], entrant.mark)
        result = self.rig.sample(
            sources,
            self.options.budget,
            REFERENCE,
            self.options.seed,
            lambda name, error: self._drop(self.entrants[name], error),
        )
        set_phase(HARNESS_MARK)
        return result

    def _open_clock(self, entrant: Entrant, clock: str) -> None:
        try:
            entrant.open_clock(clock)
        except CannotCapture as error:
            row = self.failures[entrant.name, clock] = rows.failure("skipped", str(error))
            if error.attempted:
                raise ProcessSpoilt([(entrant.name, clock)], row) from None

    def _check_after(self) -> None:
        problem = self._problem(self.options.seed + 1)
        in_place = {inputs: inputs.refill(problem.arguments) for inputs in self.inputs}
        for entrant in list(self.entrants.values()):
            with self._costing_only(entrant):
                entrant.check_again(problem)
                for clock in entrant.watches if in_place[entrant.work.inputs] else ():
                    if fault := entrant.replay_fault(clock, problem):
                        self.failures[entrant.name, clock] = rows.failure("wrong", f"as a graph: {fault}")

    def _require_unspoilt(self) -> None:
        for inputs in self.inputs:
            if not (spoilt := inputs.spoilt()):
                continue
            if self.share_inputs:
                raise _InputsSpoilt
            reason = f"changed {self._names_of(spoilt, inputs)} in place while it was being timed"
            for owner in [entrant for entrant in self.entrants.values() if entrant.work.inputs is inputs]:
                self._drop(owner, NotTimed("wrong", reason))

    @contextlib.contextmanager
    def _costing_only(self, entrant: Entrant) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, ProcessSpoilt):
            raise
        except BaseException as error:
            self._drop(entrant, error)

    def _drop(self, entrant: Entrant, error: BaseException) -> None:
        row, lanes = failure_of(error), self.heat.lanes_of(entrant.name)
        try:
            self.rig.synchronize()
        except RuntimeError:
            row = rows.failure("crashed", f"broke the CUDA context: {row['reason']}")
            raise ProcessSpoilt(lanes, row) from None
        set_phase(HARNESS_MARK)
        if row["status"] == "error":
            if self.share_inputs:
                self._require_unspoilt()  # a rival may have been the cause
            if self.options.isolate:  # there is no telling what state the exception left behind
                raise ProcessSpoilt(lanes, row)
        self.dropped.append(self.entrants.pop(entrant.name))
        self.failures |= dict.fromkeys(lanes, row)

    def _row(
        self, lane: Lane, samples: Samples, conditions: Conditions, traffic: Traffic, ceilings: Ceilings
    ) -> Row:
        (name, clock), dtype = lane, self.heat.case.dtype
        entrant, seconds = self.entrants[name], samples.seconds[name]
        watch, row = entrant.watches[clock], rows.latency(seconds)
        notes = entrant.notes | watch.notes | conditions.notes
        notes |= rows.suspicion(row["high_us"] / 1e6, traffic, ceilings, dtype)
        if REFERENCE in samples.seconds and (REFERENCE, clock) not in self.failures:
            row |= rows.against_baseline(seconds, samples.seconds[REFERENCE], self.options.margin)
        row |= rows.rates(row["median_us"] / 1e6, traffic, ceilings, dtype, watch.cache == "cold")
        context = {
            "first_call_us": 1e6 * self.first_calls[name],
            "descriptor": self.proxy.backends[name].descriptor.to_json(),
            "fingerprint": fingerprint(self.proxy, self.proxy.backends[name]),
            "peak_bytes": entrant.peak_bytes,
            "threads": torch.get_num_threads(),
            "cache": watch.cache,
            "sm_clock_mhz": conditions.sm_clock_mhz,
            "calls_per_sample": samples.calls[name] * watch.calls_in_one,
            "dropped_samples": conditions.dropped_rounds,
        }
        return row | rows.remarks(notes) | context


def failure_of(error: BaseException) -> Row:
    if isinstance(error, NotTimed):
        return rows.failure(error.status, error.reason)
    if isinstance(error, Declined):
        return rows.failure("skipped", f"declined: {error}")
    if allocation_failed(error):
        return rows.failure("skipped", str(too_large(error)))
    if isinstance(error, SystemExit):
        return rows.failure("crashed", f"it called sys.exit({error.code!r})")
    return rows.failure("error", describe_error(error))
