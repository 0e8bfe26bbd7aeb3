"""A heat: the backends that are timed side by side on one case, in one direction."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from opbench.dispatch import REFERENCE
from opbench.targets.cases import Case
from opbench.timing.plan import PlannedTiming
from opbench.timing.rows import Row

Lane = tuple[str, str]  # backend and clock


@dataclass(frozen=True)
class Heat:
    case: Case
    direction: str
    wanted: tuple[Lane, ...]  # the rows that it owes
    lanes: tuple[Lane, ...]  # what is timed: those, and the baseline
    alone: bool = False  # split off from a heat whose worker died of no clear cause
    asks_dispatch: bool = True  # False once asking which backend it picks has killed a worker

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(backend for backend, _ in self.lanes))

    @property
    def clocks(self) -> list[str]:
        return list(dict.fromkeys(clock for _, clock in self.lanes))

    def lanes_of(self, backend: str) -> list[Lane]:
        return [lane for lane in self.lanes if lane[0] == backend]

    def without(self, lanes: Iterable[Lane]) -> "Heat":
        gone = set(lanes)
        wanted = tuple(lane for lane in self.wanted if lane not in gone)
        return replace(self, wanted=wanted, lanes=tuple(lane for lane in self.lanes if lane not in gone))

    def only(self, backend: str) -> "Heat":
        """This backend beside the baseline, owing its own rows alone."""
        wanted = tuple(lane for lane in self.wanted if lane[0] == backend)
        lanes = tuple(lane for lane in self.lanes if lane[0] in (backend, REFERENCE))
        return replace(self, wanted=wanted, lanes=lanes, alone=True)

    def key(self, lane: Lane) -> Row:
        return dict(PlannedTiming(self.case, lane[0], self.direction, lane[1]).key())


def heats_of(planned: Iterable[PlannedTiming]) -> list[tuple[Heat, list[PlannedTiming]]]:
    """Each heat, with the items of its case that the plan skips."""
    groups: dict[tuple[str, ...], list[PlannedTiming]] = {}
    for item in planned:
        groups.setdefault((*item.case.key("").values(), item.direction), []).append(item)
    return [(_heat(items), [item for item in items if item.skip]) for items in groups.values()]


def _heat(items: list[PlannedTiming]) -> Heat:
    wanted = tuple((item.backend, item.clock) for item in items if not item.skip)
    baseline = [(REFERENCE, clock) for _, clock in wanted]
    return Heat(
        items[0].case, items[0].direction, wanted, tuple(dict.fromkeys(itertools.chain(wanted, baseline)))
    )
