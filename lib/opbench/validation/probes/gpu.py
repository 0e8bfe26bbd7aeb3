"""Probes that need a GPU."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench._compat.validation import delay_stream
from opbench.dispatch import Declined
from opbench.jit.emulator import session
from opbench.jit.errors import KernelFault
from opbench.targets.arguments import Arguments, is_real, same_bits, storage_bytes
from opbench.targets.cases import label
from opbench.validation.footprint import Footprint
from opbench.validation.probes import scale
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import Trial

HUGE_ELEMENTS = 2**31


def side_stream(trial: Trial) -> None:
    """Write the inputs late on a side stream, so that a kernel on any other stream reads them too early."""
    judge = trial.expect(wanted=[])
    trial.forward(judge, judge.oracle.arguments.copy())  # compiles, so that the launch below is prompt
    kernel, stand_ins = trial.kernel, _stand_ins(trial)
    if not stand_ins:
        raise OutsideDomain("no input on the GPU has other values that are safe to read early")

    def on_side_stream(*args: object) -> object:
        given = Arguments.of(trial.proxy, args).tensors
        memories = [storage_bytes(given[name]) for name in stand_ins]
        late = [memory.clone() for memory in memories]
        for name, stand_in in stand_ins.items():
            _unexpanded(given[name]).copy_(stand_in)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            delay_stream(50_000_000)  # clock cycles: some tens of milliseconds
            for memory, values in zip(memories, late, strict=True):
                memory.copy_(values)
            result = kernel(*args)
        torch.cuda.synchronize()
        return result

    trial.kernel = on_side_stream
    with trial.attempt("on a non-default stream"):
        trial.forward(judge, judge.oracle.arguments.copy())


def _stand_ins(trial: Trial) -> dict[str, Tensor]:
    """What each GPU input holds until its own values arrive. One that would not differ is left out.

    Floating-point inputs hold NaN. Others may be indices, offsets or counts, so they hold another draw from
    the factory, or else their own least value throughout.
    """
    arguments, others = trial.draw(), _another_draw(trial)
    stand_ins = {}
    for name, tensor in arguments.tensors.items():
        if not (tensor.is_cuda and tensor.numel() and tensor.layout == torch.strided):
            continue
        tensor = _unexpanded(tensor)
        if is_real(tensor) or tensor.is_complex():
            stand_ins[name] = tensor.new_full((), math.nan)
        elif name in others and not same_bits(other := _unexpanded(others[name]), tensor):
            stand_ins[name] = other
        elif not same_bits((least := _least(tensor)).expand(tensor.shape), tensor):
            stand_ins[name] = least
    return stand_ins


def _another_draw(trial: Trial) -> dict[str, Tensor]:
    """The tensors of a second draw, if its layouts and all that is not on the GPU agree with the first."""

    def outline(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        if leaf.layout != torch.strided:
            return leaf.shape
        return (leaf.shape, leaf.stride(), leaf.dtype) if leaf.is_cuda else leaf.tolist()

    ours, theirs = (pytree.tree_map(outline, trial.draw(number).args) for number in (0, 1))
    return trial.draw(1).tensors if ours == theirs else {}


def _least(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():  # fp8, which has no `min`
        return tensor.view(torch.uint8).min().view(tensor.dtype)
    return tensor.long().min().to(tensor.dtype)


def _unexpanded(tensor: Tensor) -> Tensor:
    """A view that can be written to: one element along each axis of stride 0."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def masked_loads(trial: Trial) -> None:
    """Give NaN to the lanes that a Triton load masks off without `other=`, which NVIDIA's builds set to 0."""
    case = trial.case
    for step in (1, 8, 0):  # sizes that no block divides, as far as the factory and the backend take them
        trial.resize(replace(case, shape={name: size + step for name, size in case.shape.items()}))
        with session.budget(None) as emulation:
            try:
                judge = trial.expect()
                trial.run(judge)
            except (OutsideDomain, Declined, Fault):  # the shape probes report it
                continue
            finally:
                trial.faults, trial.margin = [], None
            if not emulation.undefined_loads:
                return
            emulation.poisons_masked_lanes = True
            try:
                trial.run(judge)
            except Fault as fault:
                lines = ", ".join(sorted(emulation.undefined_loads))
                cause = KernelFault(f"lanes that a masked load leaves undefined reach a result ({lines})")
                reason = f"{cause}. With NaN in them, at {label(trial.case.shape)}, {fault.reason}"
                raise Fault("undefined lanes", reason, remedy="other=0.0 in that load") from cause
            return


def huge(trial: Trial) -> None:
    """Grows the first dimension until an offset overflows 32 bits. No float64 copy of that would fit."""
    if trial.case.virtual:
        return scale.huge_tensors(trial)
    shape = Footprint(trial.proxy, trial.case).shape_above(HUGE_ELEMENTS)
    trial.resize(replace(trial.case, shape=shape))
    trial.remark = f"at {label(shape)}"
    with trial.attempt(trial.remark):
        judge = trial.expect(wanted=[], precise=False)
        tensors = (*judge.oracle.arguments.tensors.values(), *judge.oracle.usual.values())
        if not any(isinstance(t, Tensor) and t.numel() > HUGE_ELEMENTS for t in tensors):
            raise OutsideDomain("growing the first dimension gives no input or output above 2^31 elements")
        trial.forward(judge, judge.oracle.arguments.copy())
