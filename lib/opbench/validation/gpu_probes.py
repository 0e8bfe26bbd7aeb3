"""Probes that need a GPU."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from opbench.harness.cases import label
from opbench.validation.arguments import Arguments
from opbench.validation.footprint import Footprint
from opbench.validation.rule import OutsideDomain
from opbench.validation.trial import Trial

HUGE_ELEMENTS = 2**31


def side_stream(trial: Trial) -> None:
    """The inputs arrive late on a side stream. A kernel launched on any other stream reads them too early."""
    judge = trial.expect(wanted=[])
    trial.forward(judge, judge.oracle.arguments.copy())  # compiles, so that the launch below is prompt
    kernel = trial.kernel

    def on_side_stream(*args: object) -> object:
        given = Arguments.of(trial.proxy, args)
        late = {name: given.tensors[name].clone() for name in given.reals()}
        for name in late:
            given.tensors[name].fill_(math.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # clock cycles: some tens of milliseconds
            for name, values in late.items():
                given.tensors[name].copy_(values)
            result = kernel(*args)
        torch.cuda.synchronize()
        return result

    trial.kernel = on_side_stream
    with trial.attempt("on a non-default stream"):
        trial.forward(judge, judge.oracle.arguments.copy())


def huge(trial: Trial) -> None:
    """Grows the first dimension until an offset overflows 32 bits. No float64 copy of that would fit."""
    footprint, shape = Footprint(trial.proxy, trial.case), dict(trial.case.shape)
    for name in list(shape)[:1]:
        for _ in range(400):
            if footprint.largest_tensor(shape) > 1.01 * HUGE_ELEMENTS:
                break
            shape[name] = int(shape[name] * 1.1) + 1
    trial.case, trial.remark = replace(trial.case, shape=shape), f"at {label(shape)}"
    with trial.attempt(trial.remark):
        judge = trial.expect(wanted=[], precise=False)
        tensors = (*judge.oracle.arguments.tensors.values(), *judge.oracle.usual.values())
        if not any(isinstance(t, Tensor) and t.numel() > HUGE_ELEMENTS for t in tensors):
            raise OutsideDomain("growing the first dimension gives no input or output above 2^31 elements")
        trial.forward(judge, judge.oracle.arguments.copy())
