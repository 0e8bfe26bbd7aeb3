"""Judge a backend of a random op that draws other numbers than the reference."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from opbench._compat import MissingFeature
from opbench.errors import describe_error
from opbench.statuses import Cause
from opbench.targets.arguments import is_real
from opbench.tensors import map_tensors
from opbench.validation import state
from opbench.validation.answers import distributions
from opbench.validation.answers.distributions import Kind
from opbench.validation.answers.draws import Draw, drawing, draws_of
from opbench.validation.answers.masks import Masks
from opbench.validation.answers.samples import FEWEST_CALLS, PEAK, Samples, calls, collected, seed_parameters
from opbench.validation.answers.selections import Selection, choosing
from opbench.validation.comparison import Comparison
from opbench.validation.measures import Size, one_rounding, size_of
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.oracle import Oracle
from opbench.validation.passes import GRADIENT, Pass, Results
from opbench.validation.promotion import widen
from opbench.validation.rule import Fault, OutsideDomain

Sampler = Callable[[Oracle, int, bool], Samples]  # the backend's calls: how many, and whether with gradients

FIXED_SEED = "the reference has a fixed seed, so there is no distribution to compare"
_WIDE_TIES = "its distribution depends on how it breaks ties, so that is not judged"

_FOR_MEAN, _FOR_SPREAD = 4, 8  # calls of the reference that one call of the backend is held against
_DOUBTFUL, _GROSS = 5, 15  # standard deviations


class Chance:
    """One call is judged exactly where its mask can be read. If it looks unlikely, many calls decide."""

    def __init__(
        self, comparison: Comparison, left_out: dict[str, Cause], sample: Sampler | None, seed: int
    ) -> None:
        self._comparison, self._oracle, self._left_out = comparison, comparison.oracle, left_out
        self._sample, self._seed = sample, seed
        self._few: dict[bool, Samples] = {}
        self._cleared: set[bool] = set()

    @cached_property
    def _draws(self) -> list[Draw] | None:
        return draws_of(self._oracle.reference, self._oracle.arguments)

    @property
    def exists(self) -> bool:
        return self._draws is not None

    @cached_property
    def has_distribution(self) -> bool:
        """Whether calls can differ: they draw from the global generators, or take their seed."""
        if seed_parameters(self._oracle.arguments) or not self._draws:
            return True
        numbers: list[Tensor] = []
        with state.Guard():
            for _ in range(2):
                before = state.random_states()
                watched = drawing(self._oracle.reference, lambda _, draw: numbers.append(draw.numbers))
                Pass(watched, self._oracle.arguments.copy())
            return before != state.random_states() or not torch.equal(numbers[0], numbers[len(numbers) // 2])

    @cached_property
    def _replayed(self) -> Comparison:
        """With the reference's draws held fixed, which shows its rounding."""
        draws = self._draws or []
        return self._comparison.against(
            drawing(self._oracle.reference, lambda at, _: draws[at].numbers if at < len(draws) else None)
        )

    @cached_property
    def _masks(self) -> Masks | None:
        if not self._draws or len(self._draws) > 1 or not self._draws[0].has_ends:
            return None
        return Masks(self._comparison, self._draws[0], self._replayed)

    def margin(self, results: Results, shown: Results) -> float:
        """Judge `results`. `shown` holds them and all else that the same call gave."""
        margin, gradients = 0.0, any(name.startswith(GRADIENT) for name in results)
        if self._draws and self._masks and self._masks.show_in(shown):
            margin = self._masks.margin(results, shown)
        elif not self.has_distribution:
            return self._replayed.margin(results)
        if not self.has_distribution:
            self._left_out[FIXED_SEED] = Cause.NOT_APPLICABLE
        elif gradients not in self._cleared:
            self._screen(results, gradients)
        return margin

    def _screen(self, results: Results, gradients: bool) -> None:
        if gradients not in self._few:
            self._few[gradients] = self._reference_calls(_FOR_MEAN + _FOR_SPREAD, 1, gradients)
        few, actual = self._few[gradients], collected([results])
        for name in (name for name in actual if name in few and not name.startswith(PEAK)):
            rounding = self._rounding(name, few[name])
            if _oddness(name, actual, few, rounding)[0] <= _DOUBTFUL:
                continue
            if self._sample:
                self.compare(self._sample(self._oracle, FEWEST_CALLS, gradients))
                self._cleared.add(gradients)
                return
            if len(few[name]) < 2 * FEWEST_CALLS:  # a timing has only this one call to go by
                few = self._few[gradients] = self._reference_calls(2 * FEWEST_CALLS, 1, gradients)
            oddness, is_certain = _oddness(name, actual, few, rounding)
            if oddness > _GROSS and is_certain:
                raise Fault("distribution", f"{name} is unlike any that the reference gives", subject=name)

    def _rounding(self, name: str, values: Tensor) -> float:
        usual = self._oracle.usual[name]
        if not (isinstance(usual, Tensor) and is_real(usual)):
            return 0.0
        return 2 * one_rounding(size_of(values, where=values.isfinite()), usual.dtype).rms

    def compare(self, backend: Samples, chance: float = distributions.FALSE_ALARMS) -> None:
        """Raise a Fault if these calls of the backend are not distributed as the reference's."""
        if not backend:
            return
        gradients = any(name.startswith(GRADIENT) for name in backend)
        count = max(len(next(iter(backend.values()))), 2 * FEWEST_CALLS)
        found = None
        for reference in self._sound_versions():
            training, held_out = self._two_samples(reference, count, gradients)
            if found is None:
                _require_fresh_draws(backend, held_out, seed_parameters(self._oracle.arguments))
            again = distributions.differences(backend, held_out, training, self._kinds(backend), chance)
            found = again if found is None else _in_both(found, again)
            if not found:
                return
        assert found
        if self._depends_on_ties(count, gradients):
            self._left_out[_WIDE_TIES] = Cause.NOT_APPLICABLE
            return
        raise next(iter(found.values()))[0]

    def _two_samples(self, reference: Callable[..., Any], count: int, gradients: bool) -> list[Samples]:
        both = self._reference_calls(2 * count, 2, gradients, reference)
        return [{name: rows[at : at + count] for name, rows in both.items()} for at in (0, count)]

    def _kinds(self, samples: Samples) -> dict[str, Kind]:
        return {name: self._kind(name) for name in self._oracle.usual if name in samples}

    @cached_property
    def _selections(self) -> list[Selection]:
        seen: list[Selection] = []
        self._oracle.run(choosing(self._oracle.reference, lambda _, each: seen.append(each)), gradients=False)
        return seen

    def _by_each_tie_rule(self) -> list[Callable[..., Any]]:
        reference = self._oracle.reference
        return [
            choosing(reference, lambda _, each: each.lowest_first()),
            choosing(reference, lambda _, each: each.highest_first()),
        ]

    def _depends_on_ties(self, count: int, gradients: bool) -> bool:
        """Whether the distribution depends on ties that have more outcomes than the two rules give."""
        if all(each.largest_tie <= 2 for each in self._selections):
            return False
        lowest, highest = self._by_each_tie_rule()
        training, held_out = self._two_samples(lowest, count, gradients)
        other = self._reference_calls(count, 3, gradients, highest)
        return bool(distributions.differences(other, held_out, training, self._kinds(other), 1e-3))

    def _sound_versions(self) -> Iterator[Callable[..., Any]]:
        """The reference, and versions that round or break ties otherwise. A fault must differ from all."""
        reference = self._oracle.reference
        yield reference
        yield from self._by_each_tie_rule() if self._selections else ()

        def on_changed(
            function: Callable[..., Any], change: Callable[[Tensor], Tensor]
        ) -> Callable[..., Any]:
            return lambda *args: function(*map_tensors(lambda t: change(t) if is_real(t) else t, args))

        if self._oracle.mutated:
            return
        widened = on_changed(reference, lambda tensor: widen(tensor, torch.float32))
        has_halves = any(is_real(t) and t.itemsize == 2 for t in self._oracle.arguments.tensors.values())
        for version in [widened] * has_halves + [on_changed(reference, _nudged)] * bool(self._selections):
            if self._oracle.run(version):
                yield version

    def _reference_calls(
        self, count: int, stream: int, gradients: bool, reference: Callable[..., Any] | None = None
    ) -> Samples:
        function, seed = reference or self._oracle.reference, self._seed + (stream << 32)
        try:
            with state.Guard():
                return collected(calls(function, self._oracle, count, seed, gradients=gradients))
        except MissingFeature:
            raise
        except Exception as error:
            raise_if_out_of_memory(error, "the reference")
            raise OutsideDomain(f"on other draws the reference raises {describe_error(error)}") from error

    def _kind(self, name: str) -> Kind:
        oracle, rule = self._replayed.oracle, self._comparison.rule
        usual = oracle.usual[name]
        if isinstance(usual, float) or (isinstance(usual, Tensor) and usual.is_complex()):
            usual = torch.as_tensor(usual).abs()
        if not (isinstance(usual, Tensor) and is_real(usual)):
            return Kind(Size(0.0, 0.0), 0.0, usual.shape[-1] if getattr(usual, "ndim", 0) else 1)
        magnitude = size_of(usual, where=usual.isfinite())
        floor = one_rounding(magnitude, usual.dtype)
        if usual is oracle.usual[name] and self._draws and oracle.in_float64:
            finite = usual.isfinite() & oracle.exact[name].isfinite()
            for size in (
                size_of(usual, oracle.exact[name], finite),
                *islice(oracle.spreads(name, finite), 2),
            ):
                floor = floor.at_least(size)
        else:
            floor = floor.at_least(one_rounding(magnitude, torch.float32).times(math.sqrt(usual.numel())))
        declared = Size(*((rule.atol or 0.0) + (rule.rtol or 0.0) * size for size in magnitude))
        return Kind(floor.times(rule.limit).at_least(declared), torch.finfo(usual.dtype).eps, 1)


def _nudged(tensor: Tensor) -> Tensor:
    """Each element moved by a rounding, or not."""
    return tensor * (1 + torch.randint_like(tensor, -1, 2) * torch.finfo(tensor.dtype).eps)


def _in_both(
    first: distributions.Differences, second: distributions.Differences
) -> distributions.Differences:
    shared = {
        key: (fault, columns & second[key][1] if columns.shape == second[key][1].shape else columns)
        for key, (fault, columns) in first.items()
        if key in second
    }
    return {key: found for key, found in shared.items() if found[1].any()}


def _oddness(name: str, actual: Samples, few: Samples, rounding: float) -> tuple[float, bool]:
    """By how many standard deviations one call stands out from a few, and whether that estimate is sound."""
    peak, usual = (float(each[PEAK + name].max()) for each in (actual, few))
    if peak > 4 * usual + rounding:
        return math.inf, peak > 1e6 * max(usual, 1)  # as in memory that was never written
    finite = few[name].isfinite().all(0)
    mean = few[name][:_FOR_MEAN, finite].mean(0)
    rows = torch.cat([actual[name], few[name][_FOR_MEAN:]])[:, finite]
    measures = torch.stack([(rows - mean).abs().mean(1), (rows * mean.sign()).mean(1), rows.mean(1)], 1)
    ours, theirs = measures[0], measures[1:]
    oddness = (((ours - theirs.mean(0)).abs() - rounding) / theirs.std(0)).nan_to_num(0.0)
    at = int(oddness.argmax())
    return float(oddness[at]), len(mean) >= 256 and len(theirs[:, at].unique()) > 0.9 * len(theirs)


def _require_fresh_draws(backend: Samples, reference: Samples, seeds: list[str]) -> None:
    """Raise if the backend keeps giving the same results, and the reference does not."""

    def distinct(samples: Samples) -> tuple[int, int]:
        outputs = [t for name, t in samples.items() if not name.startswith((GRADIENT, PEAK))]
        rows: Any = torch.cat(outputs, 1).nan_to_num().numpy() if outputs else []
        return len({row.tobytes() for row in rows}), len(rows)

    (ours, count), (theirs, their_count) = distinct(backend), distinct(reference)
    if ours == 1 and theirs > their_count / 2:
        cause = f"it ignores {' and '.join(seeds)}" if seeds else "its seed is constant, or it draws nothing"
        raise Fault(
            "constant seed", f"{cause}: all {count} calls give one result, and the reference's differ"
        )
    if ours < count / 2 and theirs == their_count:
        reason = f"its seed hardly changes: {count} calls give only {ours} different results"
        raise Fault("constant seed", f"{reason}, and the reference's all differ")
