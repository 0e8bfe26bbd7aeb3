"""Other values for an argument that is not a tensor, the most telling first."""

import math
import re
from collections.abc import Sequence
from typing import Any

_AXIS = re.compile(r"(^|_)(dims?|axis|axes)\d?$")
# A reference seldom rejects these above 1, though they mean nothing there.
_FRACTION = re.compile(
    r"(^|_)(p|q|prob\w*|drop\w*|beta\d|momentum|smoothing|decay|ratio|rate|eps\w*|lr)($|_)"
)


def others(name: str, value: Any, rank: int, labels: Sequence[int] = ()) -> list[Any]:
    """`rank` is that of the call's tensors, and `labels` are values that its integer tensors hold."""
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        is_axis = _AXIS.search(name.lower()) and -rank <= value < rank
        tried: list[Any] = [*range(rank), *range(-1, -rank - 1, -1)] if is_axis else _integers(value, labels)
    elif type(value) is float:
        tried = _floats(value, is_fraction=bool(_FRACTION.search(name.lower())))
    elif type(value) in (tuple, list) and value:  # such as strides, which are often equal
        ends = dict.fromkeys([0, len(value) - 1])
        return [
            type(value)([*value[:at], other, *value[at + 1 :]])
            for at in ends
            for other in others(name, value[at], rank)[:1]
        ]
    else:
        return []
    return [other for other in dict.fromkeys(tried) if other != value]


def _integers(value: int, labels: Sequence[int]) -> list[int]:
    if value < 0:  # it stands for "none", as -100 and -1 do
        return [*labels[:1], 3, 0, -1]
    return [value + 1, *labels[:1], 1, 0, 2 * value]


def _floats(value: float, is_fraction: bool) -> list[float]:
    if not math.isfinite(value):
        return [math.copysign(0.75, value)]
    moderate = 0.125 if abs(value) < 0.05 else float(f"{0.6 * value:.3g}")
    return [moderate, 0.0, 1.0, *[2.5] * (not is_fraction)]
