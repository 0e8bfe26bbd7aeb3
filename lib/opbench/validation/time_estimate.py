"""Foresee a shape on which a backend would take too long, from the time it took on others."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opbench.targets.cases import Case


@dataclass
class _Sample:
    case: Case
    seconds: float
    warm: bool = False


class TimeEstimator:
    """Keeps one backend's times by case. `measure(case)` runs it again, and gives its seconds."""

    def __init__(self, measure: Callable[[Case], float]) -> None:
        self._measure = measure
        self._samples: list[_Sample] = []

    def record(self, case: Case, seconds: float) -> None:
        self._samples.append(_Sample(case, seconds))

    def exceeds(self, case: Case, budget: float) -> bool:
        """Whether `case` would add over `budget` seconds to the fixed cost of a call.

        The fixed cost is the least of several times. The rest of the nearest shape's time is scaled linearly.
        """
        kind = case.dtype, case.variant
        alike = [
            s for s in self._samples if (s.case.dtype, s.case.variant) == kind and all(s.case.shape.values())
        ]
        if not alike:
            return False
        nearest = min(
            alike, key=lambda s: _growth(s.case.shape, case.shape) * _growth(case.shape, s.case.shape)
        )
        fixed = min(s.seconds for s in alike) if len(alike) > 1 else 0.0
        allowed = fixed + budget / _growth(nearest.case.shape, case.shape)
        if nearest.seconds > allowed and not nearest.warm:  # the first time may have included compiling
            nearest.seconds, nearest.warm = min(nearest.seconds, self._measure(nearest.case)), True
        return nearest.seconds > allowed


def _growth(old: Mapping[str, int], new: Mapping[str, int]) -> float:
    return math.prod(max(new[name] / max(old[name], 1), 1) for name in new)
