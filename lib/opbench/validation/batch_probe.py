"""Whether a row's result depends on the batch that it is in, bit for bit."""

from dataclasses import replace

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments, same_bits
from opbench.validation.passes import Results, detached
from opbench.validation.rule import OutsideDomain
from opbench.validation.shapes import multiple_above
from opbench.validation.trial import Trial

_LARGE_BATCH = {True: 256, False: 32}  # by whether the level is full


def batch_invariance(trial: Trial) -> None:
    """Call on a large batch, then on parts of it. The batch is the factory's first dimension."""
    if not trial.case.shape:
        return
    dimension, default = next(iter(trial.case.shape.items()))
    size, usual = multiple_above(default, _LARGE_BATCH[trial.full]), trial.draw().tensors
    trial.resize(replace(trial.case, shape={**trial.case.shape, dimension: size}))
    judge = trial.expect(wanted=[])
    batched = _grown(judge.oracle.arguments.tensors, usual, size, default)
    if not batched or any("random state" in name for name in judge.oracle.changes_state):
        return
    whole = detached(trial.forward(judge, judge.oracle.arguments.copy()).outputs)
    for start, count in dict.fromkeys([(0, 1), (size - 1, 1), (1, default), (size // 2, size // 4)]):

        def part(arguments: Arguments, start: int = start, count: int = count) -> Arguments:
            rows = {n: arguments.tensors[n].narrow(axis, start, count).clone() for n, axis in batched.items()}
            return arguments.replace(rows)

        with trial.attempt(f"on {count} of {size} {dimension}"):
            smaller = trial.expect(part, wanted=[])
            axes = _grown(judge.oracle.exact, smaller.oracle.exact, size, count)
            shared = [
                name
                for name, axis in axes.items()
                if _close(judge.oracle.exact[name].narrow(axis, start, count), smaller.oracle.exact[name])
            ]
            if not shared:
                raise OutsideDomain(f"the reference's results depend on the other {dimension}")
            alone = detached(trial.forward(smaller, smaller.oracle.arguments.copy()).outputs)
            differ = [n for n in shared if not same_bits(whole[n].narrow(axes[n], start, count), alone[n])]
            trial.observe(
                differ and f"{differ[0]} differs in its last bits between batches of {count} and of {size}"
            )


def _grown(large: Results, small: Results, size: int, smaller: int) -> dict[str, int]:
    """The tensors that differ in one axis only, which has the size of the batch, and that axis."""
    found = {}
    for name, tensor in large.items():
        other = small.get(name)
        if isinstance(tensor, Tensor) and isinstance(other, Tensor) and tensor.ndim == other.ndim:
            sizes = list(zip(tensor.shape, other.shape, strict=True))
            if [pair for pair in sizes if pair[0] != pair[1]] == [(size, smaller)]:
                found[name] = sizes.index((size, smaller))
    return found


def _close(a: Tensor, b: Tensor) -> bool:
    wide = torch.complex128 if a.is_complex() else torch.float64
    return torch.allclose(a.to(wide), b.to(wide), rtol=1e-5, atol=1e-7, equal_nan=True)
