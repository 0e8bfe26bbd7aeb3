"""Predict how large a shape makes the reference's tensors, without running it.

The factory and the reference run at the default shape and with each dimension doubled. Each
operation's growth is then extrapolated by itself, since a quadratic one starts out small.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from opbench._compat.dispatcher import DispatchMode
from opbench.dispatch import OpsProxy
from opbench.targets.cases import Case
from opbench.tensors import tensors_in
from opbench.validation import state

MAX_OPERATIONS = 20_000  # of the reference, on a shape that a probe derives


class _Sizes(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.elements: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.elements.append(max((tensor.numel() for tensor in tensors_in(result)), default=0))
        return result


class Footprint:
    """The reference's largest tensor and count of operations, extrapolated from the shape of `case`."""

    def __init__(self, proxy: OpsProxy, case: Case, can_trace: bool = True) -> None:
        trace = _trace if can_trace else lambda proxy, case: []
        self.defaults = {name: max(size, 1) for name, size in case.shape.items()}
        self._base = trace(proxy, replace(case, shape=self.defaults)) or [math.prod(self.defaults.values())]
        self._doubled = {
            name: trace(proxy, replace(case, shape=self.defaults | {name: 2 * size}))
            for name, size in self.defaults.items()
        }

    def largest_tensor(self, shape: Mapping[str, int]) -> float:
        sizes = [float(size) for size in self._base]
        for name, doubled in self._doubled.items():
            if len(doubled) == len(self._base):
                powers = [_power(a, b) for a, b in zip(self._base, doubled, strict=True)]
            else:
                powers = [_power(max(self._base), max(doubled)) if doubled else 1] * len(sizes)
            sizes = [
                size * self._ratio(shape, name) ** power for size, power in zip(sizes, powers, strict=True)
            ]
        return max(sizes)

    def shape_above(self, elements: int) -> dict[str, int]:
        """A shape whose first dimension has grown until a tensor has more `elements`, if it ever does."""
        shape = dict(self.defaults)
        for name, step in list(shape.items())[:1]:
            for _ in range(400):
                if self.largest_tensor(shape) > 1.01 * elements:
                    break
                shape[name] += (shape[name] // step // 10 + 1) * step
        return shape

    def operations(self, shape: Mapping[str, int]) -> float:
        """The predicted count of operations. It grows only where the reference loops in Python."""
        count = float(len(self._base))
        for name, doubled in self._doubled.items():
            added = max(len(doubled) / len(self._base) - 1, 0)
            count *= 1 + added * max(self._ratio(shape, name) - 1, 0)
        return count

    def _ratio(self, shape: Mapping[str, int], name: str) -> float:
        return max(shape[name], 1) / self.defaults[name]


def _power(before: int, after: int) -> int:
    return max(round(math.log2(after / before)), 0) if before and after else 0


def _trace(proxy: OpsProxy, case: Case) -> list[int]:
    try:
        with state.Guard(), torch.no_grad(), _Sizes() as sizes:
            proxy._pytorch_fallback(*case.make_inputs(proxy, 0))
    except Exception:  # outside the domain: growth is then taken to be linear
        return []
    return sizes.elements
