"""Probes of what shows only over several calls, or under other global settings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments, copy_tensors, same_bits
from opbench.validation import contract, state
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.passes import Pass, detached
from opbench.validation.rule import Fault
from opbench.validation.trial import Trial


def repeat(trial: Trial) -> None:
    """Make the same call many times. Every result must be right; whether all are equal is reported."""
    trial.poison = False  # deterministic mode would hide a race in a library kernel
    judge = trial.expect()
    results = detached(trial.run(judge))
    first = copy_tensors({name: value for name, value in results.items() if isinstance(value, Tensor)})
    known = len(trial.faults)
    for call in range(1, 16 if trial.full else 3):
        with trial.attempt(f"right at first, but on repeat {call} of the same call", go_on=True):
            again = trial.run(judge)
            differ = [name for name in first if name in again and not same_bits(first[name], again[name])]
            trial.observe(differ and f"{differ[0]} differs in its last bits from call to call")
        for fault in trial.faults[known:]:
            fault.kind = "flaky"
        if trial.faults[known:]:
            return


def stale(trial: Trial) -> None:
    """Call again with new values at the old addresses. Earlier results must outlive the later calls."""
    current = trial.draw()
    live = current.copy()
    earlier = _call_on_live(trial, current, live)
    as_returned = copy_tensors(earlier)
    steps = [(1, [name]) for name in current.reals(trial.proxy.spec.pinned)] + [(2, list(current.tensors))]
    for number, names in steps:
        with trial.attempt(f"after {' and '.join(names)} changed in place"):
            current = current.copy()
            if _overwrite(current, trial.draw(number), names) and _overwrite(
                live, current, list(live.tensors)
            ):
                _call_on_live(trial, current, live)
    try:
        contract.require_untouched(earlier, as_returned, "a later call")
    except Fault as fault:
        raise Fault(
            "aliasing", f"it reuses the memory of its results: {fault.reason}", excess=fault.excess
        ) from None


def _call_on_live(trial: Trial, values: Arguments, live: Arguments) -> dict[str, Tensor]:
    """Call the backend on `live` itself, which holds `values`. Gives the results that own their memory."""
    judge = trial.expect(lambda _: values)
    results = detached(trial.forward(judge, live).outputs)
    if trial.in_place(judge.oracle) or any(fault.kind == "mutation" for fault in trial.faults):
        return {}
    trial.train(judge, live.map(Tensor.detach))
    inputs = {contract.address(tensor) for tensor in live.tensors.values()}
    return {n: t for n, t in results.items() if isinstance(t, Tensor) and contract.address(t) not in inputs}


def _overwrite(target: Arguments, source: Arguments, names: Sequence[str]) -> bool:
    """Copy these tensors in place. False if one cannot be: sparse, expanded, or of a size that varies."""
    for name in names:
        old, new = target.tensors[name], source.tensors.get(name)
        if new is None or old.shape != new.shape or old.layout != torch.strided:
            return False
        if same_bits(old, new):
            continue
        if any(stride == 0 and size > 1 for size, stride in zip(old.shape, old.stride(), strict=True)):
            return False
        old.copy_(new)
    return True


def other_settings(trial: Trial) -> None:
    """Call under unusual global settings, to find one that is reset to a fixed value and not restored."""
    judge = trial.expect(wanted=[])
    arguments, kernel = judge.oracle.arguments, trial.kernel

    def with_grad_mode(*args: object) -> object:
        with torch.enable_grad():
            result = kernel(*args)
            still_on = torch.is_grad_enabled()
        torch.set_grad_enabled(not still_on)  # hand the change on to the guard, which expects it off
        return result

    trial.forward(judge, arguments.copy())
    trial.kernel = with_grad_mode
    trial.forward(judge, arguments.copy())
    if _resets_default_dtype(kernel, arguments) and not _resets_default_dtype(
        judge.oracle.reference, arguments
    ):
        raise Fault("global state", "it sets the default dtype to a fixed one, not back to the caller's")
    if (device := trial.case.device) != "cpu":  # checks run with TF32 off, which hides switching it off
        ours, theirs = (_switches_tf32_off(f, arguments, device) for f in (kernel, judge.oracle.reference))
        if ours and not theirs:
            raise Fault("global state", "it switches TF32 off, and does not put it back")


def _switches_tf32_off(function: Callable[..., object], arguments: Arguments, device: str) -> bool:
    with state.tf32(device, allowed=True), state.Guard() as guard:
        completed = _completes(function, arguments)
    return completed and any(name.endswith("precision") for name in guard.changed)


def _resets_default_dtype(function: Callable[..., object], arguments: Arguments) -> bool:
    other = torch.float32 if torch.get_default_dtype() == torch.float64 else torch.float64
    with state.Guard():
        torch.set_default_dtype(other)
        return _completes(function, arguments) and torch.get_default_dtype() != other


def _completes(function: Callable[..., object], arguments: Arguments) -> bool:
    try:
        Pass(function, arguments.copy())
    except Exception as error:  # it need not work under other settings
        raise_if_out_of_memory(error, "a call under other settings")
        return False
    return True
