"""Compare results with the one answer that an oracle gives."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import is_real, same_bits
from opbench.validation import contract
from opbench.validation.measures import Size, all_finite, one_rounding, size_of
from opbench.validation.oracle import Oracle
from opbench.validation.passes import Results
from opbench.validation.rule import Fault, Rule
from opbench.validation.verdict import Verdict, margin_if_near


class Comparison:
    """`redraws` yields oracles on other inputs of the same kind."""

    def __init__(self, oracle: Oracle, rule: Rule, redraws: Callable[[], Iterable[Oracle]]) -> None:
        self.oracle, self.rule, self._redraws = oracle, rule, redraws
        self._passed: dict[str, tuple[Tensor, float]] = {}

    def margin(self, results: Results, *, bias: bool = False) -> float:
        """The worst margin among `results`. Raises a Fault for the first that is wrong."""
        return max((self._margin(name, value, bias) for name, value in results.items()), default=0.0)

    def against(self, steered: Callable[..., Any]) -> "Comparison":
        """The same comparison, with the reference steered to another of its right answers."""
        return Comparison(self.oracle.steered(steered), self.rule, self._redraws)

    def _margin(self, name: str, actual: Any, bias: bool) -> float:
        usual = self.oracle.usual[name]
        contract.require_same_kind(name, actual, usual)
        if not isinstance(actual, Tensor):
            return self._python_value(name, actual, usual)
        if name not in self._passed or not same_bits(actual, self._passed[name][0]):
            margin = None if self.oracle.has_exact else margin_if_near(actual, usual, self.rule, bias=bias)
            if margin is None:
                margin = Verdict(self.oracle, name, self.rule, self._typical).margin(actual, bias=bias)
            self._passed[name] = actual.clone(), margin
        return self._passed[name][1]

    def _python_value(self, name: str, actual: Any, usual: Any) -> float:
        exact = self.oracle.exact[name]
        if isinstance(usual, float) and math.isfinite(usual) and math.isfinite(exact):
            dtypes = [t.dtype for t in self.oracle.arguments.tensors.values() if is_real(t)] or [
                torch.float32
            ]
            rounding = max(one_rounding(Size(0, max(abs(exact), 1)), dtype).peak for dtype in dtypes)
            margin = abs(actual - exact) / max(abs(usual - exact), rounding) / self.rule.limit
        elif isinstance(usual, float) and not math.isfinite(usual):
            margin = math.inf if math.isfinite(actual) else 0.0
        else:
            margin = 0.0 if actual in (usual, exact) else math.inf
        if not margin <= 1:
            raise Fault(
                "value", f"{name} is {actual!r}, where the reference gives {usual!r}", math.inf, subject=name
            )
        return margin

    @cached_property
    def _other_results(self) -> list[Results]:
        return [oracle.usual for oracle in self._redraws()]

    def _typical(self, name: str) -> Size | None:
        values = [results[name] for results in self._other_results if name in results]
        sizes = [size_of(value) for value in values if is_real(value) and all_finite(value)]
        if not sizes:
            return None
        return Size(
            sum(size.rms for size in sizes) / len(sizes), sum(size.peak for size in sizes) / len(sizes)
        )


def differing(ours: Results, theirs: Results, usual: Results) -> dict[str, Tensor]:
    """By result, the elements that are more than two roundings apart in the dtypes of `usual`."""
    found = {}
    for name, value in ours.items():
        other = theirs.get(name)
        if not (isinstance(value, Tensor) and isinstance(other, Tensor) and value.shape == other.shape):
            continue
        if is_real(value):
            allowed = 2 * one_rounding(size_of(value.nan_to_num(0.0, 0.0, 0.0)), usual[name].dtype).peak
            apart = ((value - other).abs_() > allowed) | (value.isnan() != other.isnan())
        else:
            apart = value.float() != other.float() if value.is_floating_point() else value != other
        if apart.any():
            found[name] = apart
    return found


def with_expected(results: Results, expected: Results, unjudged: Mapping[str, Tensor]) -> Results:
    """`results`, with the expected values in the `unjudged` elements. An unwritten element still shows."""
    made = dict(results)
    for name in results.keys() & unjudged.keys():
        actual, where = results[name], unjudged[name]
        right = expected[name].to(actual.dtype)
        if is_real(actual):
            where = where & ~(actual.isnan() & right.isfinite())
        made[name] = torch.where(where, right, actual)
    return made
