"""Judge dropout and stochastic rounding exactly: read the backend's mask, and put it into the reference.

This needs a result in which each element has two outcomes, decided by one random number.
"""

import contextlib
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import is_real
from opbench.validation.answers.draws import Draw, drawing
from opbench.validation.comparison import Comparison, differing, with_expected
from opbench.validation.measures import one_rounding, size_of
from opbench.validation.passes import GRADIENT, Results
from opbench.validation.rule import Fault

_DISTINCT = 8  # outcomes that are fewer roundings apart do not show which was drawn


class Masks:
    """For a reference that makes one `draw`. `replayed` compares with it on the numbers that it drew."""

    def __init__(self, comparison: Comparison, draw: Draw, replayed: Comparison) -> None:
        self._comparison, self._draw, self._replayed = comparison, draw, replayed.oracle
        self._zeros = torch.zeros(draw.numbers.shape, dtype=torch.bool, device=draw.numbers.device)
        noise = torch.rand(draw.numbers.shape, generator=torch.Generator().manual_seed(0))
        self._mixed = (noise < 0.5).to(self._zeros.device)
        self._last: tuple[Tensor, Comparison] | None = None
        self._doubts: tuple[Tensor, dict[str, Tensor]] | None = None

    def show_in(self, shown: Results) -> bool:
        return any(name in shown for name in self._telling)

    def margin(self, results: Results, shown: Results) -> float:
        """Judge `results`. `shown` holds them and all else that the same call gave."""
        gradients = {name: value for name, value in shown.items() if name.startswith(GRADIENT)}
        mask, sure = self._read({name: value for name, value in shown.items() if name not in gradients})
        in_backward, sure_in_backward = self._read(gradients)
        both, is_read = in_backward.where(sure_in_backward & ~sure, mask), sure | sure_in_backward
        try:
            return self._margin(results, both, is_read)
        except Fault as fault:
            # Two outcomes may be equal and round differently: a dropped element's zero is exact.
            for guess in () if is_read.all() else (~self._zeros, self._zeros):
                with contextlib.suppress(Fault):
                    return self._margin(results, both.where(is_read, guess), is_read)
            count = int(((mask != in_backward) & sure_in_backward & sure).sum())
            if count and fault.subject in gradients:
                with contextlib.suppress(Fault):
                    self._margin({fault.subject: shown[fault.subject]}, in_backward, sure_in_backward)
                    fault.kind = "mask"
                    fault.reason = (
                        f"{fault.subject} follows another random mask than the forward: "
                        f"they differ in {count:,} of {mask.numel():,} places"
                    )
            raise

    def _margin(self, results: Results, mask: Tensor, sure: Tensor) -> float:
        if self._last is None or not torch.equal(self._last[0], mask):
            self._last = mask, self._comparison.against(self._reference(mask))
        steered = self._last[1]
        exact, usual = steered.oracle.exact, steered.oracle.usual
        # A kernel may select zero where the reference multiplies a NaN by it.
        unjudged = {name: ~exact[name].isfinite() for name in results if _is_real(exact[name])}
        if not sure.all() and results.keys() - self._telling:
            for name, moved in self._in_doubt(exact, mask, sure).items():
                unjudged[name] = unjudged.get(name, moved) | moved
        return steered.margin(with_expected(results, usual, unjudged))

    def _in_doubt(self, exact: Results, mask: Tensor, sure: Tensor) -> dict[str, Tensor]:
        """The elements of sums and other results that the mask's unread elements may change."""
        known = mask.to(torch.int8).where(sure, -1)
        if self._doubts is None or not torch.equal(self._doubts[0], known):
            found: dict[str, Tensor] = {}
            for guess in (self._zeros, ~self._zeros, self._mixed, ~self._mixed):
                other = self._under(mask.where(sure, guess))
                for name, moved in differing(exact, other, self._replayed.usual).items():
                    found[name] = found.get(name, moved) | moved
            self._doubts = known, found
        return self._doubts[1]

    def _reference(self, mask: Tensor) -> Callable[..., Any]:
        return drawing(self._comparison.oracle.reference, lambda _, draw: draw.at_ends(mask))

    def _under(self, mask: Tensor) -> Results:
        return self._replayed.run(self._reference(mask), exact=True)

    @cached_property
    def _outcomes(self) -> tuple[Results, Results]:
        return self._under(self._zeros), self._under(~self._zeros)

    @cached_property
    def _telling(self) -> list[str]:
        """The results whose elements have two outcomes, each by its own element of the mask."""
        if not self._draw.has_ends:
            return []
        low, high = self._outcomes
        names = [
            name for name in low.keys() & high.keys() if self._spread(self._zeros, low[name]) is not None
        ]
        for mask in (self._mixed, ~self._mixed) if names else ():
            found = self._under(mask)
            names = [
                name
                for name in names
                if name in found
                and _same(found[name], high[name].where(self._spread(mask, low[name]), low[name])).all()
            ]
        drawn = self._replayed.exact
        names = [n for n in names if (_same(drawn[n], low[n]) | _same(drawn[n], high[n])).all()]
        if self._draw.gives_bits:
            return sorted(names)
        return sorted(name for name in names if not _same(low[name], high[name]).all())

    def _spread(self, mask: Tensor, like: Any) -> Any:
        """`mask` in the shape of a result, or None if that has no element for each of the mask's."""
        if not isinstance(like, Tensor) or like.is_complex():
            return None
        if like.numel() == mask.numel():
            return mask.reshape(like.shape)
        with contextlib.suppress(RuntimeError):
            return mask.expand(like.shape)
        return None

    def _read(self, shown: Results) -> tuple[Tensor, Tensor]:
        """The mask that is nearest to these results, and where they leave no doubt."""
        lean, gap = torch.zeros(2, *self._zeros.shape, dtype=torch.float64, device=self._zeros.device)
        for name in (name for name in self._telling if name in shown):
            low, high, actual = (results[name].double() for results in (*self._outcomes, shown))
            rounding = self._rounding(name, low, high)
            lean += self._gathered(((actual - low).abs() - (actual - high).abs()) / rounding)
            gap += self._gathered((((high - low).abs() / rounding).nan_to_num(0, 0) > _DISTINCT).double())
        return lean > 0, gap > 0

    def _gathered(self, values: Tensor) -> Tensor:
        """The sum of the finite values that belong to each element of the mask."""
        values, shape = values.nan_to_num(0.0, 0.0, 0.0), self._zeros.shape
        return values.reshape(shape) if values.numel() == shape.numel() else values.sum_to_size(shape)

    def _rounding(self, name: str, low: Tensor, high: Tensor) -> float:
        usual, exact = self._replayed.usual[name], self._replayed.exact[name]
        if not is_real(usual):
            return 1e-30
        magnitude = size_of(low, where=low.isfinite()).at_least(size_of(high, where=high.isfinite()))
        finite = usual.isfinite() & exact.isfinite()
        sizes = size_of(usual, exact, finite), *islice(self._replayed.spreads(name, finite), 1)
        return max(size.peak for size in (one_rounding(magnitude, usual.dtype), *sizes))


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and is_real(value)


def _same(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a.double(), b.double(), rtol=1e-12, atol=0, equal_nan=True)
