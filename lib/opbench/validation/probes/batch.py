"""Whether a row's result depends on the batch that it is in, bit for bit."""

from dataclasses import replace

import torch
from torch import Tensor

from opbench.dispatch import Declined
from opbench.targets.arguments import Arguments, same_bits
from opbench.validation.expected import Judge
from opbench.validation.passes import Results, detached
from opbench.validation.rule import Fault
from opbench.validation.trial import Trial


def batch_invariance(trial: Trial) -> None:
    """Call on the whole batch, then on parts of it. The batch is the factory's first dimension."""
    case = trial.case
    dimension, size = next(iter(case.shape.items()), ("", 0))
    if size < 2:
        return
    trial.resize(replace(case, shape={**case.shape, dimension: 2 * size}))
    doubled = trial.draw().tensors
    trial.resize(case)
    judge = trial.expect(wanted=[])
    batched = _grown(doubled, judge.oracle.arguments.tensors, 2 * size, size)
    if not batched or judge.oracle.advances_random_state:
        return
    whole = _outputs(trial, judge)
    for start, count in dict.fromkeys([(0, 1), (size - 1, 1), (1, min(8, size - 1)), (0, size // 2)]):

        def part(arguments: Arguments, start: int = start, count: int = count) -> Arguments:
            rows = {n: arguments.tensors[n].narrow(axis, start, count).clone() for n, axis in batched.items()}
            return arguments.replace(rows)

        with trial.attempt(f"on {count} of its {dimension} alone"):
            smaller = trial.expect(part, wanted=[])
            exact, axes = judge.oracle.exact, _grown(judge.oracle.exact, smaller.oracle.exact, size, count)
            shared = [
                n for n in axes if _close(exact[n].narrow(axes[n], start, count), smaller.oracle.exact[n])
            ]
            if shared:  # otherwise the reference itself mixes the rows
                alone = _outputs(trial, smaller)
                differ = [
                    n for n in shared if not same_bits(whole[n].narrow(axes[n], start, count), alone[n])
                ]
                trial.observe(
                    differ and f"{differ[0]} differs in its last bits between {dimension}={count} and {size}"
                )
    trial.margin = None if trial.holds is None else trial.margin


def _outputs(trial: Trial, judge: Judge) -> Results:
    try:
        return detached(trial.forward(judge, judge.oracle.arguments.copy()).outputs)
    except Fault as fault:
        if fault.__cause__ is None:
            raise
        # Whether an exception is a failure is for the shape probes to say.
        raise Declined(f"it does not take this batch size: {fault.reason}") from None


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
