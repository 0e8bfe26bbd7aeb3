"""Whether a backend's calls of a random op are distributed as the reference's.

Some calls of the reference, the *training* calls, define statistics of a call. An exact rank test then
compares each statistic between the backend's calls and further ones of the reference.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opbench.validation.answers.rank_test import lies_above
from opbench.validation.answers.samples import PEAK, Samples
from opbench.validation.measures import Size
from opbench.validation.passes import GRADIENT
from opbench.validation.rule import Fault

FALSE_ALARMS = 1e-9  # at most, in one comparison

_SLACK = 0.02  # of a standard deviation. It lets a kernel compare its random numbers in 8 bits
_SYSTEMATIC = 0.2  # the share of the allowed rounding that may go one way in all elements
_UNSHIFTED = 3  # the rank of a statistic whose mean is right
_CLIP = 5.0  # standard deviations


class Kind(NamedTuple):
    """What is known of a result beforehand."""

    allowed: Size  # the error that rounding explains. Zero for integers
    spacing: float  # of its dtype's values, relative to them. Zero for integers
    row: int  # the size of its last dimension


class Statistic(NamedTuple):
    kind: str  # of the fault
    result: str
    meaning: str
    of: Callable[[Samples], Tensor]  # a row for each call, or each group of calls
    slack: Tensor | float
    above_only: bool = False


Differences = dict[
    tuple[str, str], tuple[Fault, Tensor]
]  # the fault, and the statistic's columns that show it


def differences(
    backend: Samples, reference: Samples, training: Samples, kinds: Mapping[str, Kind], chance: float
) -> Differences:
    """Those that sound rounding does not explain, the most telling first."""
    names = [name for name in kinds if all(name in each for each in (backend, reference, training))]
    scores = {name: _Scores(name, training[name], kinds[name]) for name in names}
    statistics = [each for name in names for each in _of_one_result(scores[name], training, kinds[name])]
    statistics += _between_passes(scores, training)
    found: list[tuple[tuple[bool, int], Statistic, Fault, Tensor]] = []
    for each in statistics:
        ours, theirs = (each.of(sample).nan_to_num(1e300) for sample in (backend, reference))
        if not (ours.numel() and theirs.numel()):
            continue
        ours, theirs = (sample.reshape(len(sample), -1) for sample in (ours, theirs))
        share = chance / (2 * len(statistics) * ours.shape[1])
        columns = lies_above(ours, theirs, each.slack, share)
        if not each.above_only:
            columns |= lies_above(-ours, -theirs, each.slack, share)
        if columns.any():
            at = int(columns.nonzero()[0])
            reason = (
                f"{each.result} {each.meaning} is {_summary(ours[:, at])} over {len(backend[each.result])} "
                f"calls, and the reference's is {_summary(theirs[:, at])}"
            )
            rank = each.result.startswith(GRADIENT), _rank(each, ours[:, at], theirs[:, at])
            fault = Fault(each.kind, reason, subject=each.result)
            if rank[1] == _UNSHIFTED and ours.shape[1] == 1 and ours.std() > 1.3 * theirs.std():
                fault.kind, fault.reason = "dependence", f"{reason}, as if its rows shared random numbers"
            found.append((rank, each, fault, columns))
    found.sort(key=lambda entry: entry[0])
    return {(each.result, each.meaning): (fault, columns) for _, each, fault, columns in found}


def _rank(statistic: Statistic, ours: Tensor, theirs: Tensor) -> int:
    """Which cause to name. A wrong mean looks like dependence too, and dependence widens every statistic."""
    error = (ours.var() / len(ours) + theirs.var() / len(theirs)).sqrt()
    is_shifted = (ours.mean() - theirs.mean()).abs() > statistic.slack + 6 * error
    if statistic.kind == "distribution":
        return 1 if is_shifted else _UNSHIFTED
    return 0 if statistic.kind == "mask" and ours.mean() < theirs.mean() / 2 else 2


def _summary(values: Tensor) -> str:
    return "not finite" if values.abs().max() >= 1e300 else f"{values.mean():.3g} ± {values.std():.2g}"


class _Scores:
    """Gives each element in standard deviations from its mean, or as 0 if it varies only by rounding."""

    def __init__(self, name: str, training: Tensor, kind: Kind) -> None:
        self.name, self.finite = name, training.isfinite().all(0)
        training = training.where(self.finite, 0.0)
        self.mean, self._deviation = training.mean(0), training.std(0)
        rounding = (kind.allowed.rms + 2 * kind.spacing * self.mean.abs()).clamp(max=kind.allowed.peak)
        low, high = training.aminmax(dim=0)
        neighbours = high - low <= kind.spacing * torch.maximum(low.abs(), high.abs())
        if neighbours.double().mean() > 0.99 and (high > low).double().mean() > 0.25:
            rounding = torch.zeros_like(rounding)  # stochastic rounding: the last bit is all that varies
        self.varies = self._deviation > rounding + 1e-14 * self.mean.abs()
        self.count = int(self.varies.sum())
        share = (rounding / self._deviation)[self.varies]
        self.slack = _SLACK + _SYSTEMATIC * float(share.mean()) if self.count else 0.0
        self.skew = self({name: training}).pow(3).mean(0).sign()

    def __call__(self, samples: Samples) -> Tensor:
        scores = (samples[self.name] - self.mean) / self._deviation
        return scores.nan_to_num(0.0).clamp(-_CLIP, _CLIP).where(self.varies, 0.0)

    def pooled(self, values: Tensor) -> Tensor:
        return values.sum(1) / self.count


def _of_one_result(scores: _Scores, training: Samples, kind: Kind) -> Iterator[Statistic]:
    name, slack = scores.name, scores.slack

    def statistic(
        meaning: str, of: Callable[[Samples], Tensor], slack: float, above: bool = False
    ) -> Statistic:
        return Statistic("distribution", name, f"has another distribution: {meaning}", of, slack, above)

    if (peak := training[PEAK + name]).isfinite().all():
        room = float(peak.max()) + kind.allowed.peak
        yield statistic("its largest magnitude", lambda s: s[PEAK + name], room, True)
    if scores.count:
        yield from _of_independence(scores, training)
        pooled: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
            "its mean shift away from zero, in standard deviations,": (
                lambda z: z * scores.mean.sign(),
                slack,
            ),
            "its mean shift, in standard deviations,": (lambda z: z, slack),
            "its mean shift towards the rarer outcome": (lambda z: z * scores.skew, slack),
            "its relative variance": (torch.square, 3 * slack),
            "its mean distance from the mean, in standard deviations,": (torch.abs, slack),
        }
        for meaning, (change, room) in pooled.items():
            yield statistic(meaning, lambda s, change=change: scores.pooled(change(scores(s))), room)  # type: ignore[misc]
    if not kind.spacing:
        seen = training[name].T.sort(1).values.contiguous()

        def frequencies(samples: Samples) -> Tensor:
            values = samples[name].T.contiguous()
            counts = torch.searchsorted(seen, values, right=True) - torch.searchsorted(seen, values)
            return counts.T.double() / seen.shape[1]

        def rarity(samples: Samples) -> Tensor:
            return -(frequencies(samples) + 1 / seen.shape[1]).log().mean(1)

        def repeats(samples: Samples) -> Tensor:
            rows = samples[name].unflatten(1, (-1, kind.row)).sort(2).values
            return (rows.diff(dim=2) == 0).double().mean((1, 2))

        unseen = "the share of values that the reference never gave"
        yield statistic(unseen, lambda s: (frequencies(s) == 0).double().mean(1), _SLACK / 10, True)
        yield statistic("the mean surprisal of its values", rarity, _SLACK)
        if kind.row > 1 and len(seen) % kind.row == 0:
            yield statistic("the share of repeats in a row", repeats, _SLACK / 10)
    # Each element has its own test, so the slack need not cover more than rounding.
    yield statistic("one of its elements", lambda s: s[name][:, scores.finite], kind.allowed.peak)


def _of_independence(scores: _Scores, training: Samples) -> Iterator[Statistic]:
    """Products of the scores of two calls have lost each element's sign, and keep its correlations."""

    def products(samples: Samples, apart: int = 1) -> Tensor:
        z = scores(samples)
        groups = z[: len(z) // (2 * apart) * (2 * apart)].unflatten(0, (-1, 2, apart))
        return (groups[:, 0] * groups[:, 1]).squeeze(1)

    def between_elements(samples: Samples) -> Tensor:
        each = products(samples)
        return _correlations(each, each)[:, 1 : each.shape[1]] / scores.count

    def between_calls(samples: Samples) -> Tensor:
        return _correlations(*products(samples, 2).unbind(1)) / scores.count

    def statistic(meaning: str, of: Callable[[Samples], Tensor]) -> Statistic:
        return Statistic("dependence", scores.name, meaning, of, _SLACK, True)

    def strongest(correlations: Callable[[Samples], Tensor]) -> Callable[[Samples], Tensor]:
        usual = correlations(training).mean(0)
        return lambda samples: (correlations(samples) - usual).amax(1)

    calls, elements = "is not independent from call to call", "shares random numbers between rows or blocks"
    yield statistic(f"{calls}: the correlation of two calls", lambda s: scores.pooled(products(s)))
    if scores.count > 1:
        yield statistic(f"{elements}: the strongest correlation at one distance", strongest(between_elements))
        yield statistic(f"{elements}: their common movement", lambda s: scores.pooled(products(s)).abs())
        yield statistic(f"{calls}: the correlation with the last call, shifted,", strongest(between_calls))


def _correlations(a: Tensor, b: Tensor) -> Tensor:
    """For each pair of rows, their dot product at every shift."""
    size = 2 << (a.shape[1] - 1).bit_length()
    return torch.fft.irfft(torch.fft.rfft(a.float(), size).conj() * torch.fft.rfft(b.float(), size), size)


def _between_passes(scores: Mapping[str, _Scores], training: Samples) -> Iterator[Statistic]:
    """A call whose outputs resemble a training call's has gradients that do too, if both follow one mask."""
    outputs = [each for name, each in scores.items() if each.count and not name.startswith(GRADIENT)]

    def likeness(parts: list[_Scores]) -> Callable[[Samples], Tensor]:
        known = torch.cat([part(training) for part in parts], 1).float()
        return lambda samples: _unit_rows(torch.cat([part(samples) for part in parts], 1).float() @ known.T)

    for name, gradient in scores.items():
        if outputs and gradient.count and name.startswith(GRADIENT):

            def agreement(samples: Samples, gradient: _Scores = gradient) -> Tensor:
                return (likeness(outputs)(samples) * likeness([gradient])(samples)).sum(1).double()

            meaning = "follows other random numbers than the forward: its agreement with the outputs"
            yield Statistic("mask", name, meaning, agreement, 2 * gradient.slack)


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix, dim=1)
