"""The probe of a random op: what shows only over many calls."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from opbench._compat import MissingFeature
from opbench.dispatch import Declined
from opbench.statuses import Cause
from opbench.targets.cases import label
from opbench.validation import state
from opbench.validation.answers import samples
from opbench.validation.answers.chance import FIXED_SEED
from opbench.validation.answers.draws import draws_of
from opbench.validation.expected import Judge
from opbench.validation.oracle import Oracle
from opbench.validation.passes import Pass, Results
from opbench.validation.rule import Fault
from opbench.validation.trial import Trial

_CALLS = {True: 512, False: 128}  # by whether the level is full
_FEW_CALLS = 2 * samples.FEWEST_CALLS
_ELEMENTS = 1 << 20  # over all calls of one comparison
_SECONDS = 4.0  # for the backend's calls past the first few
_MANY_BLOCKS = 1 << 14  # elements, so that a kernel's blocks repeat
_JUDGED_ALONE = 4


def many_draws(trial: Trial) -> None:
    """Compare distributions at the default shape, and with the first and the last dimension grown."""
    if not _elements(trial):
        return
    judge = trial.expect()
    if not judge.chance.has_distribution:
        trial.left_out[FIXED_SEED] = Cause.NOT_APPLICABLE
        return
    trial.forward(judge, judge.oracle.arguments.copy())
    _require_no_reseeding(trial, judge.oracle)
    size = max((value.numel() for value in judge.oracle.usual.values() if torch.is_tensor(value)), default=1)
    _compare(trial, judge, max(_FEW_CALLS, min(_CALLS[trial.full], _ELEMENTS // max(size, 1))))
    if trial.full and not judge.oracle.no_gradients:  # kernels keep a path for inference
        _compare(trial, trial.expect(wanted=[]), _FEW_CALLS)
    for shape in _grown_shapes(trial):
        trial.resize(replace(trial.case, shape=shape))
        with trial.attempt(f"at {label(shape)}"):
            judge = trial.expect(wanted=[])
            try:
                trial.forward(judge, judge.oracle.arguments.copy())
            except Fault as fault:
                if fault.kind != "error":
                    raise
                raise Declined(f"at {label(shape)} {fault.reason}") from None  # the shape probes grade that
            _compare(trial, judge, _FEW_CALLS)


def _grown_shapes(trial: Trial) -> list[dict[str, int]]:
    """The first and the last dimension, each doubled until a kernel would need many blocks."""
    case, grown = trial.case, []
    names = list(case.shape)
    for name in dict.fromkeys(names[:1] + names[-1:]) if _elements(trial) < _MANY_BLOCKS else ():
        for doublings in range(1, 9):
            shape = {**case.shape, name: case.shape[name] << doublings}
            trial.resize(replace(case, shape=shape))
            if _elements(trial) >= _MANY_BLOCKS:
                grown.append(shape)
                break
    return grown


def _elements(trial: Trial) -> int:
    """Of the largest input or draw. 0 if the op draws nothing, or rejects the case."""
    try:
        draws = draws_of(trial.proxy._pytorch_fallback, trial.draw())
    except MissingFeature:
        raise
    except Exception:  # other probes report it
        return 0
    if draws is None:
        return 0
    tensors = [*trial.draw().tensors.values(), *(draw.numbers for draw in draws)]
    return max((tensor.numel() for tensor in tensors), default=1)


def _compare(trial: Trial, judge: Judge, count: int) -> None:
    oracle = judge.oracle
    first: list[Results] = []
    gradients = bool(trial.train(judge, oracle.arguments.copy()))

    def keeping(calls: Iterator[Results]) -> Iterator[Results]:
        for results in calls:
            first.extend([results] * (len(first) < _JUDGED_ALONE))
            yield results

    with trial.calling(oracle, "over many calls"):
        calls = samples.calls(trial.kernel, oracle, count, trial.seed, gradients=gradients, seconds=_SECONDS)
        backend = samples.collected(keeping(calls))
    for results in first if not trial.rule.verify else ():
        trial.record(judge, results)
    judge.chance.compare(backend)
    trial.margin = trial.margin or 0.0


def _require_no_reseeding(trial: Trial, oracle: Oracle) -> None:
    with trial.calling(oracle, ""):
        ours = _reseeded(trial.kernel, oracle)
    if ours:
        with state.Guard():
            ours = [name for name in ours if name not in _reseeded(oracle.reference, oracle)]
    if ours:
        what = " and ".join(ours)
        reason = (
            f"it reseeds {what}, so what the whole process draws next no longer follows from its own seed"
        )
        raise Fault("global state", reason, subject=f"reseeds {what}")


def _reseeded(function: Callable[..., Any], oracle: Oracle) -> list[str]:
    """The global generators that a call leaves with another seed, or in a state of its own choosing."""
    after, found = [], []
    for seed in (1, 2):
        state.seed_generators(seed)
        Pass(function, oracle.arguments.copy())
        after.append(state.random_states())
        found += [state.TORCH_RANDOM] * (torch.initial_seed() != seed)
    return list(dict.fromkeys(found + [name for name in after[0] if after[0][name] == after[1].get(name)]))
