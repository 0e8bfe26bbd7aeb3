"""Which shapes would take too much memory or time to be worth running."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from opbench.dispatch import OpsProxy
from opbench.machine import host
from opbench.process.workers import in_phase
from opbench.statuses import Cause
from opbench.targets.cases import Case, label
from opbench.validation.footprint import MAX_OPERATIONS, Footprint
from opbench.validation.plan import CheckOptions, PlannedCheck, Skip
from opbench.validation.time_estimate import TimeEstimator

IN_FOOTPRINT = "footprint"
MAX_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 25}  # in any one tensor of the reference
TIME_SHARE = 1 / 30  # of the timeout, for a backend's calls on one derived shape
RETRY_FACTOR = 10  # on the budgets of time and emulation, for a probe that they would drop altogether
_BYTES_PER_ELEMENT = 128  # at the peak of a float64 forward and backward


class Budget:
    """Decides which shapes to skip for one backend. `measure(case)` runs it, and gives its seconds."""

    def __init__(
        self,
        proxy: OpsProxy,
        defaults: Mapping[str, int],
        options: CheckOptions,
        measure: Callable[[Case], float],
        can_trace: bool = True,
    ) -> None:
        self.can_trace = can_trace
        self.proxy, self.options, self.defaults = proxy, options, defaults
        self.estimator = TimeEstimator(measure)
        self._footprints: dict[str, Footprint] = {}

    def skip(self, planned: PlannedCheck, case: Case) -> Skip | None:
        """Why this case is not run, if it is not. A shape that the user gave need only fit in memory."""
        if all(size <= self.defaults[name] for name, size in case.shape.items()):
            return None
        footprint = self._footprint(case)
        given = planned.probe == "shape.given" or (self.options.only is not None and self.options.shapes)
        limit = host.free_memory(case.device) // _BYTES_PER_ELEMENT
        if not given:
            usual = footprint.largest_tensor(self.defaults)
            limit = min(
                limit,
                int(max(MAX_ELEMENTS["cpu" if case.virtual else torch.device(case.device).type], 2 * usual)),
            )
        if (elements := footprint.largest_tensor(case.shape)) > limit:
            return _over(
                "memory budget", f"a tensor of about {elements:,.0f} elements; the limit is {limit:,}"
            )
        if given:
            return None
        if footprint.operations(case.shape) > MAX_OPERATIONS:
            return _over("loop budget", f"the reference would run more than {MAX_OPERATIONS:,} operations")
        if not planned.is_retry and self.estimator.exceeds(case, seconds := self._seconds):
            skip = _over(
                "time budget", f"it would take more than {seconds:.3g} s; a longer timeout raises that"
            )
            return skip._replace(may_retry=not self.estimator.exceeds(case, seconds * RETRY_FACTOR))
        return None

    @property
    def _seconds(self) -> float:
        """The time budget. Estimates are rough, so a short timeout gets a larger share."""
        timeout = self.options.timeout
        return max(timeout * TIME_SHARE, min(timeout / 2, 2))

    def _footprint(self, case: Case) -> Footprint:
        if (variant := label(case.variant)) not in self._footprints:
            with in_phase(IN_FOOTPRINT):
                self._footprints[variant] = Footprint(
                    self.proxy, replace(case, shape=self.defaults), self.can_trace
                )
        return self._footprints[variant]


def _over(budget: str, how: str) -> Skip:
    return Skip(Cause.OVER_BUDGET, f"over the {budget}: {how}")
