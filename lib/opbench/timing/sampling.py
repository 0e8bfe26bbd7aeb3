"""The sampling loop: warm up, then take one sample of each source a round, in random order, until done.

It knows nothing of tensors or devices. A source may be a clock here, or a worker elsewhere.
"""

import math
import random
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from opbench.timing import statistics

FEWEST_ROUNDS = 3
MOST_ROUNDS = 2000
OVERTIME = 10  # slow calls may take this many budgets to reach the rounds that a rank interval needs

_FIRST_LOOK = 24
_LOOK_GROWTH = 1.5  # each look is a chance to stop on a lucky streak, so looks are few
_TIGHT_RATIO = 0.004
_TIGHT_MEDIAN = 0.01
_WARM_UP_SHARE = 0.3
_WINDOW_SHARE = 0.02
_WINDOW_ROUNDS = 3
_STILL_IMPROVING = 0.97
_FLOOR_SECONDS = 1e-9  # a coarse clock may read zero, which has no logarithm

Name = TypeVar("Name", bound=Hashable)  # of a source


class Source(Protocol):
    shortest_sample: float  # seconds; calls are batched to last this long. 0: never batch

    def measure(self, calls: int) -> float:
        """Seconds a call, over one batch of calls."""


@dataclass
class Samples(Generic[Name]):
    """Seconds a call, by source. Equal positions belong to one round."""

    seconds: dict[Name, list[float]] = field(default_factory=dict)
    calls: dict[Name, int] = field(default_factory=dict)

    @property
    def rounds(self) -> int:
        return min(map(len, self.seconds.values()), default=0)


@dataclass(frozen=True)
class StoppingRule:
    budget: float
    at_least: float = 0.0  # seconds before which a tight interval does not stop it
    baseline: Hashable = None

    def out_of_time(self, rounds: int, elapsed: float) -> bool:
        if rounds < FEWEST_ROUNDS:
            return False
        allowed = self.budget * (OVERTIME if rounds < statistics.FEWEST_FOR_RANKS else 1)
        return elapsed >= allowed or rounds >= MOST_ROUNDS

    def is_tight(self, samples: Samples[Any], elapsed: float) -> bool:
        """Whether the intervals are narrow enough. Stopping once a difference shows would find false ones."""
        if elapsed < max(self.at_least, self.budget / 3):
            return False
        series = samples.seconds.values()
        if any(statistics.median(seconds).half_width > _TIGHT_MEDIAN for seconds in series):
            return False
        baseline = samples.seconds.get(self.baseline)
        return not baseline or all(statistics.ratio(s, baseline).half_width <= _TIGHT_RATIO for s in series)


def sample(
    sources: Mapping[Name, Source],
    rule: StoppingRule,
    *,
    seed: int | None = None,
    now: Callable[[], float] = time.perf_counter,
    after_round: Callable[[], None] | None = None,
    drops: type[Exception] | None = None,
) -> Samples[Name]:
    """Sample until `rule` stops it. A source that raises `drops` is left out, and the others go on."""
    start = now()
    rounds = _Rounds(sources, random.Random(seed), drops)
    _warm_up(rounds, rule.budget, now)
    samples, next_look = Samples(calls=rounds.calls), _FIRST_LOOK
    while rounds.sources and not rule.out_of_time(samples.rounds, now() - start):
        taken = rounds.take()
        samples.seconds = {name: samples.seconds.get(name, []) for name in rounds.sources}
        for name, seconds in taken.items():
            samples.seconds[name].append(seconds)
        if after_round:
            after_round()
        if samples.rounds >= next_look:
            if rule.is_tight(samples, now() - start):
                break
            next_look = math.ceil(next_look * _LOOK_GROWTH)
    return samples


class _Rounds(Generic[Name]):
    def __init__(
        self, sources: Mapping[Name, Source], order: random.Random, drops: type[Exception] | None
    ) -> None:
        self.sources, self.order, self.drops = dict(sources), order, (drops,) if drops else ()
        self.calls = dict.fromkeys(sources, 1)

    def take(self) -> dict[Name, float]:
        taken = {}
        for name in self.order.sample(list(self.sources), len(self.sources)):
            try:
                taken[name] = max(self.sources[name].measure(self.calls[name]), _FLOOR_SECONDS)
            except self.drops:
                del self.sources[name]
        return taken

    def size_batches(self, seconds: Mapping[Name, float]) -> None:
        """Set the calls in each source's batch. Like speeds get one size, so fixed costs favour neither."""
        calls = 0
        for name in sorted(self.sources, key=lambda name: -seconds[name]):
            shortest = self.sources[name].shortest_sample
            if calls * seconds[name] < shortest / 2:
                calls = max(1, round(shortest / seconds[name]))
            self.calls[name] = calls if shortest else 1


def _warm_up(rounds: _Rounds[Name], budget: float, now: Callable[[], float]) -> None:
    """Take rounds until no source beats its best time, which noise can only raise."""
    deadline = now() + _WARM_UP_SHARE * budget
    best: dict[Name, float] = {}
    while rounds.sources:
        window_end, window = now() + _WINDOW_SHARE * budget, [rounds.take()]
        while rounds.sources and now() < deadline and (len(window) < _WINDOW_ROUNDS or now() < window_end):
            window.append(rounds.take())
        latest = {name: min(taken[name] for taken in window) for name in rounds.sources}
        improving = any(latest[name] < _STILL_IMPROVING * best.get(name, math.inf) for name in latest)
        best = {name: min(latest[name], best.get(name, math.inf)) for name in latest}
        rounds.size_batches(best)
        if not improving or now() >= deadline:
            return
