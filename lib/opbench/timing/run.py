"""Run a plan in worker processes, so that a backend's crash or hang costs its own rows and no others."""

import contextlib
import functools
import gc
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opbench.dispatch import REFERENCE
from opbench.errors import find_name
from opbench.process.workers import WorkerDied, run_in_worker, set_phase
from opbench.targets.cases import Case, name_of_device
from opbench.targets.error_locations import with_cell_names
from opbench.targets.gpu_code import Sign
from opbench.targets.target import Target
from opbench.timing import rows
from opbench.timing.ceilings import Ceilings
from opbench.timing.heat import Heat, Lane, heats_of
from opbench.timing.marks import DISPATCH_MARK, HARNESS_MARK, INPUTS_MARK, backend_mark
from opbench.timing.nvml import SharedGpuWarning
from opbench.timing.options import TimingOptions
from opbench.timing.plan import PlannedTiming
from opbench.timing.race import ProcessSpoilt, run_heat
from opbench.timing.rig import CACHES, open_rig
from opbench.timing.rows import Row

REHEARSED = "rehearsed on the virtual GPU, which gives no times"
_CEILINGS_KEEP_SECONDS = 600
_device_name = functools.cache(name_of_device)
_ceilings: dict[tuple[str, int | None], tuple[float, Ceilings]] = {}  # by device and threads, with their age


@dataclass
class _Outcome:
    """What a worker says of one heat. If lanes are missing, they need a new worker."""

    lanes: dict[Lane, Row]
    ceilings: Ceilings


def run_timings(target: Target, planned: Iterable[PlannedTiming], options: TimingOptions) -> Iterator[Row]:
    """Exactly one row for each planned item, case by case. Any subset of a plan may be given."""
    heats: deque[Heat] = deque()
    for heat, skipped in heats_of(planned):
        yield from (_row(item.case, item.key(), rows.failure("skipped", item.skip)) for item in skipped)
        if heat.wanted:
            heats.append(heat)
    warned = False
    while heats:
        for row in _one_worker(target, heats, options):
            if "shared_gpu" in row["flags"] and not warned:
                warned = True
                message = f"another process has the GPU open, so timings of {target.name} may be too slow"
                warnings.warn(message, SharedGpuWarning, stacklevel=2)
            yield _with_cpu_path_noted(row, target)


def _with_cpu_path_noted(row: Row, target: Target) -> Row:
    if (row["device"], row["status"], target.backends[row["backend"]].gpu_code) != ("cpu", "ok", Sign.KERNEL):
        return row
    note = "; ".join(
        filter(None, [row["note"], "this is the time of its CPU path, and not of its GPU kernel"])
    )
    return row | {"flags": f"{row['flags']} cpu_path".strip(), "note": note}


def _one_worker(target: Target, heats: deque[Heat], options: TimingOptions) -> Iterator[Row]:
    """Takes finished work off `heats`, until they are done or the worker is."""
    home = (heats[0].case.place, options.threads)
    measured_at, ceilings = _ceilings.get(home, (-float("inf"), Ceilings()))
    if time.monotonic() - measured_at > _CEILINGS_KEEP_SECONDS:
        measured_at, ceilings = time.monotonic(), Ceilings()
    # A suspect gets a process to itself, so that it cannot be blamed for what another left behind.
    share = [heats[0]] if heats[0].alone else list(heats)
    outcomes = run_in_worker(
        _job,
        target,
        share,
        options,
        ceilings,
        timeout=options.timeout,
        isolate=options.isolate,
        virtual=heats[0].case.virtual,
    )
    try:
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                _ceilings[home] = (measured_at, outcome.ceilings)
                yield from _settle(heats, outcome.lanes)
    except WorkerDied as death:
        yield from _after_death(heats, death)


def _job(target: Target, heats: list[Heat], options: TimingOptions, ceilings: Ceilings) -> Iterator[_Outcome]:
    proxy = target.load()
    for heat in heats:
        set_phase(HARNESS_MARK)
        try:
            with open_rig(
                heat.case.device, find_name("cache", options.cache, CACHES), options.threads
            ) as rig:
                lanes = run_heat(proxy, heat, options, rig, ceilings)
                gc.collect(1)  # a caught exception's frames hold tensors
        except ProcessSpoilt as spoilt:
            yield _Outcome(dict.fromkeys(spoilt.lanes, spoilt.row), ceilings)
            return
        yield _Outcome(lanes, ceilings)


def _settle(heats: deque[Heat], lanes: dict[Lane, Row]) -> list[Row]:
    """The rows that the first heat owes for these lanes. What else it owes stays first in line."""
    heat = heats.popleft()
    if (rest := heat.without(lanes)).wanted:
        heats.appendleft(rest)
    return [_row(heat.case, heat.key(lane), lanes[lane]) for lane in heat.wanted if lane in lanes]


def _after_death(heats: deque[Heat], death: WorkerDied) -> list[Row]:
    if not heats:
        return []
    if death.phase == DISPATCH_MARK:  # some backend's loader or checker, which must not cost its rivals' rows
        for index, heat in enumerate(list(heats)):
            heats[index] = replace(heat, asks_dispatch=False)
        return []
    heat, row = heats[0], rows.failure(death.status, death.reason)
    rivals = [name for name in heat.backends if name != REFERENCE]
    if culprit := next((name for name in rivals if backend_mark(name) == death.phase), None):
        return _settle(heats, dict.fromkeys(heat.lanes_of(culprit), row))
    if not heat.alone:
        # No backend was running, but one may have left damage behind. Try the reference, then each apart.
        heats.popleft()
        heats.extendleft(heat.only(name) for name in reversed([REFERENCE, *rivals]))
        return []
    if rivals:
        return _settle(heats, dict.fromkeys(heat.lanes, row))
    return _after_reference_died(heats, death)


def _after_reference_died(heats: deque[Heat], death: WorkerDied) -> list[Row]:
    """It died with no other backend in the process."""
    first, row = heats[0], rows.failure(death.status, death.reason)
    family = []
    while heats and (heats[0].case, heats[0].direction) == (first.case, first.direction):
        family.append(heats.popleft())
    if death.phase == backend_mark(REFERENCE):  # it can still check the others, if not race them
        heats.extendleft(heat.without(heat.lanes_of(REFERENCE)) for heat in reversed(family[1:]))
        family = family[:1]
    elif death.phase == INPUTS_MARK and "out of memory" in death.summary:
        row = rows.failure("skipped", f"too large for memory: {death.summary}")
    else:
        row = rows.failure(death.status, f"in the input factory, the reference or the check: {death.reason}")
    return [_row(heat.case, heat.key(lane), row) for heat in family for lane in heat.wanted]


def _row(case: Case, key: Row, measured: Row) -> Row:
    measured = without_times(measured) if case.virtual else measured
    return with_cell_names(rows.complete(key | measured | {"device_name": _device_name(case.place)}))


def without_times(measured: Row) -> Row:
    """What is left of a timing that was rehearsed on the virtual GPU."""
    return rows.failure("skipped", REHEARSED) if measured["status"] == "ok" else measured
