"""Judge one result tensor against the oracle. docs/validation.md gives the rule in words."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from opbench.targets.arguments import is_real, same_bits
from opbench.validation import own_rule
from opbench.validation.measures import Size, all_finite, bias_of, one_rounding, shows_bias, size_of
from opbench.validation.oracle import Oracle
from opbench.validation.passes import GRADIENT
from opbench.validation.rule import Fault, OutsideDomain, Rule

# The cheap floors settle most cases. From this margin up, the dear ones are computed too.
CLOSE = 0.5
FEW_ELEMENTS = 64
_SURE = 1e5  # a margin m that survives k noise runs is luck with a chance of about m ** -k


def margin_if_near(actual: Tensor, usual: Tensor, rule: Rule, *, bias: bool = False) -> float | None:
    """A bound on the margin, where `actual` is so near the reference that no oracle could fail it.

    Its error is at most the reference's own, which is a floor, plus its distance from the reference.
    """
    if rule.compare or rule.verify or rule.has_tolerances:
        return None
    if same_bits(actual, usual):
        return min(1 / rule.limit, 1.0) if is_real(actual) and actual.numel() else 0.0
    if not is_real(actual) or (bias and shows_bias(actual)):
        return None
    floor = one_rounding(size_of(usual), usual.dtype)
    bound = (1 + size_of(actual, usual).over(floor)) / rule.limit
    return bound if math.isfinite(floor.peak) and bound <= CLOSE else None


class Verdict:
    """Judges the result called `name`. `typical(name)` gives its magnitude on other draws of the inputs."""

    def __init__(self, oracle: Oracle, name: str, rule: Rule, typical: Callable[[str], Size | None]) -> None:
        self.oracle, self.name, self.rule, self.typical = oracle, name, rule, typical
        self.usual, self.exact = oracle.usual[name], oracle.exact[name]

    @cached_property
    def _magnitude(self) -> Size:
        return size_of(self.exact)

    def margin(self, actual: Tensor, *, bias: bool) -> float:
        """The error over what the rule allows. Raises a Fault rather than return more than 1."""
        if self.rule.compare:
            if objection := own_rule.objection(self.rule.compare, actual, self.exact):
                raise self._fault(actual, "value", objection)
            return 0.0
        if not actual.numel():
            return 0.0
        if actual.is_complex():
            actual, self.usual, self.exact = (_as_pairs(t) for t in (actual, self.usual, self.exact))
        if self.rule.has_tolerances:
            if not is_real(actual):
                actual, self.usual, self.exact = actual.double(), self.usual.double(), self.exact.double()
            return self._within_tolerances(actual, self._finite_elements(actual))
        if not is_real(actual):
            return self._matches_exactly(actual)
        margin = self._within_limit(actual, self._finite_elements(actual))
        return max(margin, self._unbiased(actual)) if bias else margin

    def _finite_elements(self, actual: Tensor) -> Tensor | None:
        """Where values can be compared (None: everywhere), once finiteness agrees."""
        largest = torch.finfo(actual.dtype).max
        if all_finite(actual) and all_finite(self.usual) and self._magnitude.peak <= largest:
            return None
        magnitude, usual_finite, finite = self.exact.abs(), self.usual.isfinite(), actual.isfinite()
        # At the edge of the range, one rounding decides between a number and infinity.
        if (spurious := usual_finite & (magnitude < 0.9 * largest) & ~finite).any():
            if self.oracle.overflows_as_operand(self.name):
                raise OutsideDomain("an operand of the reference's matrix product overflows half precision")
            what = "NaN" if actual[spurious].isnan().any() else "infinity"
            raise self._fault(actual, "non-finite", f"has {what} where the reference is finite", spurious)
        lost = ~usual_finite & ~(magnitude / 1.1 <= largest) & finite
        if lost.any() and (idle := self.oracle.ignores_nan(self.name)) is not None and idle.ndim == lost.ndim:
            lost &= ~idle
        if lost.any():
            what = "NaN" if self.usual[lost].isnan().any() else "infinity"
            raise self._fault(actual, "lost NaN", f"is finite where the reference gives {what}", lost)
        return finite & usual_finite & (magnitude <= largest)

    def _within_tolerances(self, actual: Tensor, where: Tensor | None) -> float:
        allowed = (self.rule.atol or 0.0) + (self.rule.rtol or 0.0) * self.exact.abs().double()
        excess = self._error(actual, where).div_(allowed).nan_to_num_(0.0, math.inf)
        if (margin := excess.max().item()) > 1:
            raise self._fault(actual, "value", f"is outside the tolerances {self.rule}", excess, margin)
        return margin

    def _within_limit(self, actual: Tensor, where: Tensor | None) -> float:
        error = size_of(actual, self.exact, where)
        floor = self._cheap_floor(actual.dtype, where)

        def margin() -> float:
            return error.over(floor) / self.rule.limit

        if margin() > CLOSE and not self.oracle.usual[self.name].is_complex():
            for runs, spread in enumerate(self.oracle.spreads(self.name, where), start=1):
                floor = floor.at_least(spread)
                if margin() <= CLOSE or margin() > _SURE ** (1 / runs):
                    break
        if margin() > CLOSE and actual.numel() < FEW_ELEMENTS and (typical := self.typical(self.name)):
            # A few sums may all come out near zero by chance, while their terms are rounded as ever.
            floor = floor.at_least(one_rounding(typical, actual.dtype))
        if margin() > 1 and self.oracle.saw_steps:
            off = self._error(actual, where)
            for run, other in enumerate(self.oracle.rerounded(self.name)):
                off[off <= 2 * (other - self.exact).abs()] = 0
                before, error = error, size_of(off)
                if margin() <= 1 or (run >= 5 and error == before):
                    break
        if margin() > 1:
            reason = (
                f"is off by up to {error.peak:.3g} (RMS {error.rms:.3g}), {error.over(floor):,.0f} times "
                f"what rounding explains; the limit is {self.rule.limit:g}"
            )
            allowed = min(floor.peak * self.rule.limit, error.peak / 2)
            raise self._fault(actual, "value", reason, self._error(actual, where) / allowed, margin())
        return margin()

    def _cheap_floor(self, dtype: torch.dtype, where: Tensor | None) -> Size:
        magnitude = self._magnitude if where is None else size_of(self.exact, where=where)
        floor = one_rounding(magnitude, dtype).at_least(size_of(self.usual, self.exact, where))
        if not magnitude.peak and self.name.startswith(GRADIENT):
            # A backward may reach an exact zero by cancellation, of terms as large as the other gradients.
            others = (size_of(t) for name, t in self.oracle.exact.items() if name.startswith(GRADIENT))
            for size in (size for size in others if math.isfinite(size.peak)):
                floor = floor.at_least(one_rounding(size, dtype))
        if not self.oracle.in_float64 or self.oracle.usual[self.name].is_complex():
            # The oracle's sums are not visible, so allow for one as long as the longest axis.
            longest = max(
                (size for t in self.oracle.arguments.tensors.values() for size in t.shape), default=1
            )
            floor = floor.at_least(one_rounding(magnitude, torch.float32).times(math.sqrt(longest)))
        return floor

    def _matches_exactly(self, actual: Tensor) -> float:
        wrong = _differs(actual, self.exact) & ~_differs(self.usual, self.exact)
        for other in self.oracle.rerounded(self.name) if wrong.any() else ():
            wrong &= ~_differs(other, self.exact)
            if not wrong.any():
                break
        if wrong.any():
            raise self._fault(
                actual, "mismatch", "differs from the reference, and rounding does not explain it", wrong
            )
        return 0.0

    def _unbiased(self, actual: Tensor) -> float:
        if self.rule.bias is None or not shows_bias(actual):
            return 0.0
        bias = bias_of(actual, self.usual, self.exact)
        if bias is None:
            return 0.0
        if bias.ulps > self.rule.bias:
            reason = (
                f"is biased {bias.direction} by {bias.ulps:.2f} ulp on average, as if it were not rounded to "
                f"nearest; the limit is {self.rule.bias:g}"
            )
            raise self._fault(actual, "bias", reason, actual != self.usual, bias.ulps / self.rule.bias)
        return bias.ulps / self.rule.bias

    def _error(self, actual: Tensor, where: Tensor | None) -> Tensor:
        error = actual.to(torch.float64, copy=True).sub_(self.exact).abs_()
        return error if where is None else error.masked_fill_(~where, 0.0)

    def _fault(
        self, actual: Tensor, kind: str, reason: str, excess: Tensor | None = None, margin: float = math.inf
    ) -> Fault:
        if excess is not None and excess.dtype == torch.bool:
            excess = excess.to(torch.float16) * 10
        tensors = {"actual": actual, "expected": self.exact}
        return Fault(kind, f"{self.name} {reason}", margin, excess, tensors, subject=self.name)


def _as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())


def _differs(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return a != b
    a, b = a.float(), b.float()
    return (a != b) & ~(a.isnan() & b.isnan())
