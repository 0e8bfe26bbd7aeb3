"""Probes of the backward pass."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from opbench.dispatch import Declined
from opbench.validation.expected import Judge
from opbench.validation.probes.layouts import LAYOUTS, Layout, laid_out, scalar_expanded
from opbench.validation.rule import Fault, NoBackward, OutsideDomain
from opbench.validation.trial import FORWARD_ONLY_REMEDY, REUSES_BUFFERS, Trial, each_then_all

# What code raises on purpose. A TypeError or a KeyError is state that the first backward used up.
_REFUSALS = (RuntimeError, AssertionError, ValueError)
_FEW_WEIGHTS = 4  # a module's further weights are frozen only all together


def with_gradients(trial: Trial, judge: Judge) -> Judge:
    """`judge`, if there are gradients to check. Otherwise it raises, which skips the probe."""
    if not trial.has_backward:
        raise NoBackward("it is declared forward-only, or gradients were left out")
    if judge.oracle.no_gradients:
        raise OutsideDomain(judge.oracle.no_gradients)
    return judge


def _differentiate(trial: Trial, judge: Judge) -> None:
    margin = trial.margin
    try:
        run = trial.forward(with_gradients(trial, judge), judge.oracle.arguments.copy(), gradients=True)
        trial.backward(judge, run)
    except Declined:
        trial.margin = margin  # a forward alone is no pass for a gradient probe
        raise


def all_gradients(trial: Trial) -> None:
    """A backward that is not implemented skips the other probes, and is a refusal here."""
    try:
        _differentiate(trial, trial.expect())
    except NoBackward as error:
        if error.__cause__ is None:
            raise
        raise Fault("error", str(error), remedy=FORWARD_ONLY_REMEDY) from error.__cause__


def partial_gradients(trial: Trial) -> None:
    names = trial.differentiable()
    outputs = list(with_gradients(trial, trial.expect()).oracle.upstream)
    weights = [name for name in names if name in trial.draw().weights]
    groups = [[name] for name in names if len(weights) <= _FEW_WEIGHTS or name not in weights]
    groups += [weights] * (len(weights) > _FEW_WEIGHTS)
    subsets = groups * (len(groups) > 1)
    subsets += [[name for name in names if name not in group] for group in groups] if len(groups) > 2 else []
    for wanted in subsets:
        with trial.attempt(f"requires_grad on {' and '.join(wanted)} only"):
            _differentiate(trial, trial.expect(wanted=wanted))
    for output in outputs if len(outputs) > 1 else ():
        with trial.attempt(f"backward from {output} only"):
            _differentiate(trial, trial.expect(upstream=partial(_only, output)))


def _only(name: str, upstream: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: upstream[name]}


def two_forwards(trial: Trial) -> None:
    judges = [with_gradients(trial, trial.expect(draw=number)) for number in range(2)]
    runs = [trial.forward(judge, judge.oracle.arguments.copy(), gradients=True) for judge in judges]
    try:
        for judge, run in zip(judges, runs, strict=True):
            trial.backward(judge, run)
    except Fault as fault:
        fault.reason = f"with two forwards before the backward: {fault.reason}"
        raise


def backward_twice(trial: Trial) -> None:
    if trial.reuses_buffers:
        raise Declined("it declares that it reuses its buffers, so a second backward is not checked")
    judge = with_gradients(trial, trial.expect())
    run = trial.forward(judge, judge.oracle.arguments.copy(), gradients=True)
    for which in ("first", "second"):
        try:
            trial.backward(judge, run, retain=True)
        except Fault as fault:
            # Had a plain backward raised too, `gradient.all` would report it.
            if isinstance(fault.__cause__, _REFUSALS):
                raise Declined(f"it refuses to keep its graph: {fault.reason}") from fault
            fault.reason = f"the {which} backward with retain_graph: {fault.reason}"
            fault.remedy = REUSES_BUFFERS if which == "second" else fault.remedy
            raise


def upstream_probe(kind: str, trial: Trial) -> None:
    usual = with_gradients(trial, trial.expect()).oracle.upstream
    layouts = LAYOUTS[kind] | ({"expanded from one number": scalar_expanded} if kind == "expanded" else {})
    for description, layout in layouts.items():
        changed = [name for name, gradient in usual.items() if layout(gradient) is not None]
        for chosen in each_then_all(changed, each=trial.full):
            with trial.attempt(f"the upstream gradient {description}"):
                _differentiate(trial, trial.expect(upstream=partial(_lay_out_upstream, layout, chosen)))


def _lay_out_upstream(
    layout: Layout, chosen: Sequence[str], upstream: dict[str, Tensor]
) -> dict[str, Tensor]:
    return upstream | {name: laid_out(layout, upstream[name]) for name in chosen}
