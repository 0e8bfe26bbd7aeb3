"""The plan: one item for each row to come. Runs none of the user's code in this process."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opbench.errors import UsageError, find_name
from opbench.statuses import Cause
from opbench.targets.calls import cases_of
from opbench.targets.cases import CASE_KEY, Case, expand_shapes, expand_variants, label
from opbench.targets.placement import placements
from opbench.targets.target import BackendInfo, Target
from opbench.timing.options import CACHES, DIRECTIONS, TimingOptions, select_clocks, select_names

TIMING_KEY = (*CASE_KEY, "direction", "clock")
NOT_TIMED = "it would be emulated on the virtual GPU, and is never timed"

Skip = tuple[Cause, str]  # and the reason


@dataclass(frozen=True)
class PlannedTiming:
    case: Case
    backend: str
    direction: str
    clock: str
    skip: Skip | None = None  # when the plan already shows that this row will be skipped

    def key(self) -> dict[str, str]:
        return self.case.key(self.backend) | {"direction": self.direction, "clock": self.clock}


def plan_timings(target: Target, options: TimingOptions) -> list[PlannedTiming]:
    options.require_valid_numbers()
    find_name("cache", options.cache, CACHES)
    device = target.select_device(options.device)
    backends, dtypes = target.select_backends(options.backends), target.select_dtypes(options.dtypes)
    shapes = [] if options.calls and not options.shapes else expand_shapes(target.dimensions, options.shapes)
    if not (backends and dtypes):
        raise UsageError(f"nothing to time: the list of {'dtypes' if backends else 'backends'} is empty")
    variants = expand_variants(target.variants, options.variants, first_only=True)
    directions = select_names("direction", options.directions, DIRECTIONS)
    clocks = select_clocks(options.clocks, device)
    cases = [
        (Case.on(device, target.name, dtype, shape, variant), directions)
        for dtype, variant, shape in itertools.product(dtypes, variants, shapes)
    ]
    cases += [(case, [case.call["direction"]]) for case in cases_of(target.name, options.calls, device)]
    compiled = _spread(
        list({label(case.shape): case.shape for case, _ in cases}.values()), options.compile_shapes
    )

    emulated = _only_emulated(target, backends, options)
    planned: dict[tuple[str, ...], PlannedTiming] = {}  # a call may be one of the grid's cases
    for case, own_directions in cases:
        for direction, clock, backend in itertools.product(own_directions, clocks, backends):
            skip = _reason_to_skip(target.backends[backend], case, compiled)
            if not skip and NOT_TIMED and (case.virtual or backend in emulated):
                skip = Cause.EMULATED, NOT_TIMED
            item = PlannedTiming(case, backend, direction, clock, skip)
            planned.setdefault(tuple(item.key().values()), item)
    return list(planned.values())


def by_case(planned: Iterable[PlannedTiming]) -> list[list[PlannedTiming]]:
    """The items of each case and direction, which are timed together."""
    groups: dict[tuple[str, ...], list[PlannedTiming]] = {}
    for item in planned:
        groups.setdefault((*item.case.key("").values(), item.direction), []).append(item)
    return list(groups.values())


def _only_emulated(target: Target, backends: list[str], options: TimingOptions) -> set[str]:
    """The backends that hold GPU code and have no CPU path, though they declare no devices."""
    if not target.is_split(options.device):
        return set()
    undeclared = [name for name in backends if target.backends[name].devices != ("cuda",)]
    placed = placements(target, undeclared, options.device, options.timeout)
    return {name for name in placed if "cpu" not in placed[name].devices}


def _reason_to_skip(backend: BackendInfo, case: Case, compiled: set[str]) -> Skip | None:
    if backend.devices is not None and case.device.partition(":")[0] not in backend.devices:
        return (
            Cause.OTHER_DEVICE,
            f"runs on {' and '.join(backend.devices)}, and this timing is on {case.device}",
        )
    if backend.compiles_per_shape and label(case.shape) not in compiled:
        reason = (
            f"compiles for each shape, and this one is outside its budget (compile_shapes={len(compiled)})"
        )
        return Cause.OVER_BUDGET, reason
    return None


def _spread(shapes: Sequence[Mapping[str, int]], count: int | None) -> set[str]:
    """The labels of `count` shapes, evenly from the largest to the smallest."""
    ordered = [label(shape) for shape in sorted(shapes, key=lambda shape: -math.prod(shape.values()))]
    if count is None or count >= len(ordered):
        return set(ordered)
    return {ordered[round(index * (len(ordered) - 1) / max(count - 1, 1))] for index in range(count)}
