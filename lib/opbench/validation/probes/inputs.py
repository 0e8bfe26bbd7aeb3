"""Probes of the factory's own arguments: as they are, in other layouts, and with hard values."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments, is_real
from opbench.validation.expected import Judge
from opbench.validation.measures import size_of
from opbench.validation.passes import GRADIENT
from opbench.validation.probes.layouts import LAYOUTS, laid_out
from opbench.validation.probes.values import VALUES
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import Trial, each_then_all

LOST_DIGITS = "lost digits"  # a kind of fault, and only a warning
_EXTREME = ("large", "huge", "large_mean")
_DIGIT = 10  # a margin


def plain(trial: Trial) -> None:
    trial.run(trial.expect(), bias=True)


def layout_probe(kind: str, trial: Trial) -> None:
    arguments, spec = trial.draw(), trial.proxy.spec
    names = arguments.reals((*spec.pinned, *spec.mutates)) if kind == "expanded" else list(arguments.tensors)
    names = [name for name in names if name not in arguments.weights]  # a module lays out its own
    if kind == "expanded" and trial.reuses_buffers:  # nothing can be written to an expanded tensor
        trial.has_backward = False
    for description, layout in LAYOUTS[kind].items():
        changed = [name for name in names if laid_out(layout, t := arguments.tensors[name]) is not t]
        # One at a time finds a kernel that uses one argument's strides for another.
        groups, known = list(each_then_all(changed, each=trial.full)), len(trial.faults)
        for chosen in groups:
            with trial.attempt(f"{' and '.join(chosen)} {description}"):
                trial.run(
                    trial.expect(partial(Arguments.map, change=partial(laid_out, layout), names=chosen))
                )
            if not trial.full and len(chosen) > 1 and any(fault.__cause__ for fault in trial.faults[known:]):
                groups += [[name] for name in chosen]  # a guard on one must not hide the others


def value_probe(kind: str, trial: Trial) -> None:
    arguments = trial.draw()
    names = [name for name in arguments.reals(trial.proxy.spec.pinned) if arguments.tensors[name].numel()]
    names = [
        name
        for name in names
        if name not in arguments.weights and arguments.tensors[name].layout == torch.strided
    ]
    for number, (description, change) in enumerate(VALUES[kind].items()):
        # The most extreme scales, multiplied together, leave the range where float32 means anything.
        together = kind != "nan" and not (kind in ("huge", "tiny") and number > 0)
        for chosen in each_then_all(names, together=together):
            with trial.attempt(f"{' and '.join(chosen)} {description}"):
                # Where autograd puts NaN is an accident of how the reference is written.
                wanted: list[str] | None = [] if kind == "nan" else None
                judge = trial.expect(partial(Arguments.map, change=change, names=chosen), wanted=wanted)
                if kind in _EXTREME:
                    _require_headroom(judge)
                with _noting_lost_digits(trial) if kind in _EXTREME else contextlib.nullcontext():
                    trial.run(judge)
        if not trial.full:
            return


@contextlib.contextmanager
def _noting_lost_digits(trial: Trial) -> Iterator[None]:
    """At extreme values, sound formulas differ by a digit: a stored logsumexp is rounded at its own size."""
    try:
        yield
    except Fault as fault:
        if fault.kind != "value" or not (fault.margin or math.inf) < _DIGIT or trial.rule.has_tolerances:
            raise
        fault.kind = LOST_DIGITS
        trial.faults.append(fault.with_traceback(None))


def _require_headroom(judge: Judge) -> None:
    """Leave out results near the end of their dtype's range: sound code may overflow on the way to them."""
    oracle = judge.oracle
    for name, usual in oracle.usual.items():
        if not (isinstance(usual, Tensor) and is_real(usual)):
            continue
        if size_of(usual).peak < torch.finfo(usual.dtype).max / 8:
            continue
        exact = oracle.exact[name]
        if (
            size_of(exact, where=exact.isfinite() & (usual != torch.finfo(usual.dtype).min)).peak
            > torch.finfo(usual.dtype).max / 4
        ):
            if not name.startswith(GRADIENT):
                raise OutsideDomain(f"the reference's {name} nears the end of its dtype's range")
            oracle.no_gradients = "the reference's gradient nears the end of its dtype's range"
