"""Probes that go beyond the factory's arguments. A change is kept only if the reference accepts it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbench.dispatch.signatures import signature_of
from opbench.targets.arguments import Arguments, is_real, same_bits
from opbench.targets.cases import value_label
from opbench.validation import state
from opbench.validation.guards import is_guard
from opbench.validation.passes import Pass, Results
from opbench.validation.probes import scalars
from opbench.validation.probes.values import moved
from opbench.validation.rule import Fault, OutsideDomain
from opbench.validation.trial import Trial, device_is_usable, each_then_all

_INDEX_DTYPES = {torch.int64: torch.int32, torch.int32: torch.int64}
_ASSUMED_OF_ALL = ("broadcast", "dtype")  # one missing check, which shows once for each argument
_SHIFTS = (-16, 16, -5)  # into the tails of activations


class Change(NamedTuple):
    names: Sequence[str]  # of the arguments that it changes
    description: str
    apply: Callable[[Arguments], Arguments]


Changes = Callable[[Trial, Arguments], Iterator[Change]]


def argument_probe(kind: str, trial: Trial) -> None:
    """Try every change of one kind. Each may have a cause of its own, so a fault does not end the probe."""
    changes, can_be_pinned = ARGUMENTS[kind]
    arguments = _with_defaults(trial, trial.draw())
    before = functools.cache(lambda: trial.expect(wanted=[]).oracle.usual)
    at_fault: dict[str, Fault] = {}
    for change in changes(trial, arguments):
        if at_fault.keys() & change.names:
            continue
        names, known = " and ".join(change.names), len(trial.faults)
        with trial.attempt(f"{names} {change.description}", go_on=True):
            _try(trial, kind, change, before)
        for fault in trial.faults[known:]:
            if is_guard(fault.__cause__) or fault.kind in ("mutation", "aliasing", "global state"):
                continue
            fault.subject = names
            at_fault |= dict.fromkeys(change.names, fault)
            if can_be_pinned and not fault.remedy:
                fault.remedy = f"pinned={list(dict.fromkeys(map(_parameter, change.names)))}"
        if not device_is_usable(trial.case.device):
            break
    if kind in _ASSUMED_OF_ALL and at_fault:
        _report_once(trial, at_fault)


def _report_once(trial: Trial, at_fault: dict[str, Fault]) -> None:
    """Keep the first of these faults, and name the other arguments in it."""
    first = next(iter(at_fault.values()))
    trial.faults = [fault for fault in trial.faults if fault is first or fault not in at_fault.values()]
    if others := [name for name, fault in at_fault.items() if fault is not first]:
        first.reason += f"\nIt goes wrong with {', '.join(others)} too."


def _try(trial: Trial, kind: str, change: Change, before: Callable[[], Results]) -> None:
    def apply(arguments: Arguments) -> Arguments:
        return change.apply(_with_defaults(trial, arguments))

    # On a GPU, a reference rejects an index by a device assertion, which ends the context.
    is_risky = trial.case.device != "cpu" and kind in ("index", "scalar")
    if is_risky and not _runs_on_cpu(trial, apply(trial.draw())) and _runs_on_cpu(trial, trial.draw()):
        return
    try:
        judge = trial.expect(apply)
    except OutsideDomain:
        return
    outputs = {name: judge.oracle.usual[name] for name in judge.oracle.outputs}
    if kind in ("none", "broadcast") and not _same_shapes(outputs, before()):
        return  # it means something else, as None does in an index
    if kind == "scalar" and _same_values(outputs, before()):
        return  # the reference ignores it, so it says nothing about other values
    trial.run(judge)


def _runs_on_cpu(trial: Trial, arguments: Arguments) -> bool:
    try:
        with state.Guard():
            Pass(trial.proxy._pytorch_fallback, arguments.copy().map(Tensor.cpu))
    except Exception:
        return False
    return True


def _same_shapes(ours: Results, theirs: Results) -> bool:
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(
        ours[name].shape == theirs[name].shape
        for name in shared
        if isinstance(ours[name], Tensor) and isinstance(theirs[name], Tensor)
    )


def _same_values(ours: Results, theirs: Results) -> bool:
    def same(a: Any, b: Any) -> bool:
        return same_bits(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b

    return ours.keys() == theirs.keys() and all(same(ours[name], theirs[name]) for name in ours)


def _parameter(name: str) -> str:
    """The argument that holds the tensor `name`."""
    return name.partition("[")[0].partition(".")[0]


def _with_defaults(trial: Trial, arguments: Arguments) -> Arguments:
    """With the reference's further defaults spelled out, as far as the backend has the same parameters."""
    signature = signature_of(trial.proxy._pytorch_fallback)
    ours = list(signature.parameters.values()) if signature else []
    for position, parameter in list(enumerate(ours))[len(arguments.args) :]:
        is_shared = trial.parameters[position : position + 1] == [parameter.name]
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not (is_shared and is_positional) or parameter.default is parameter.empty:
            break
        arguments = arguments.appended(parameter.name, parameter.default)
    return arguments


def _setting(values: dict[str, Any]) -> Callable[[Arguments], Arguments]:
    return lambda arguments: arguments.with_values(values)


def _mapping(names: Sequence[str], description: str, change: Callable[[Tensor], Tensor]) -> Change:
    return Change(names, description, lambda arguments: arguments.map(change, names))


def _operands(arguments: Arguments) -> dict[str, Tensor]:
    """The dense tensors that the caller passes, and not those that a module or another object holds."""
    tensors = arguments.tensors.items()
    return {name: t for name, t in tensors if "." not in name and t.layout == torch.strided and t.numel()}


def _indices(trial: Trial, arguments: Arguments) -> dict[str, Tensor]:
    pinned = arguments.within(trial.proxy.spec.pinned)
    return {n: t for n, t in _operands(arguments).items() if t.dtype in _INDEX_DTYPES and n not in pinned}


def other_scalars(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    rank = max((tensor.ndim for tensor in arguments.tensors.values()), default=0)
    labels = [int(tensor.flatten()[0]) for tensor in _indices(trial, arguments).values()]
    for name, value in arguments.by_parameter().items():
        if name not in trial.proxy.spec.pinned:
            for other in scalars.others(name, value, rank, labels)[: None if trial.full else 2]:
                yield Change([name], f"set to {other}", _setting({name: other}))


def none_for_optional(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    """A tensor is optional if the reference takes None for it; any other argument, by its default."""
    signature = signature_of(trial.proxy._pytorch_fallback)
    optional = [p.name for p in signature.parameters.values() if p.default is None] if signature else []
    given = {name: value for name, value in arguments.by_parameter().items() if value is not None}
    tensors = [
        n for n, value in given.items() if isinstance(value, Tensor) and value.dtype not in _INDEX_DTYPES
    ]
    names = [name for name in list(given)[1:] if name in optional or name in tensors]
    together = [name for name in names if name in optional]
    for chosen in [*([name] for name in names), *[together] * (len(together) > 1)]:
        yield Change(chosen, "set to None", _setting(dict.fromkeys(chosen)))


def broadcast_operands(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    written = arguments.within(trial.proxy.spec.mutates)
    operands = {name: tensor for name, tensor in _operands(arguments).items() if name not in written}
    if len(arguments.tensors) < 2 or not operands:
        return
    first, *others = operands
    groups = [[name] for name in others]
    for shape in dict.fromkeys(operands[name].shape for name in others):
        alike = [name for name in others if operands[name].shape == shape]
        groups += [alike] * (len(alike) > 1)  # such as cos and sin
        groups += [[first]] * (shape == operands[first].shape)  # otherwise the first sets the result's size
    for names in groups:
        shape = operands[names[0]].shape
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            smaller = (*shape[:axis], 1, *shape[axis + 1 :])
            yield _mapping(names, f"broadcast from {smaller}", functools.partial(_first_along, axis))
        if len(shape) > 1 and trial.full:
            yield _mapping(names, f"broadcast from {tuple(shape[1:])}", lambda tensor: tensor[0].clone())


def _first_along(axis: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, 0, 1).clone(memory_format=torch.contiguous_format)


def another_dtype(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    """One tensor at a time: float32 among halves, bfloat16 among floats, and the other width of an index."""
    several = len(arguments.reals()) > 1
    for name, tensor in reversed(_operands(arguments).items()):  # a float32 weight is the commonest
        other = _INDEX_DTYPES.get(tensor.dtype)
        if is_real(tensor) and several:
            other = torch.bfloat16 if tensor.dtype == torch.float32 else torch.float32
        if other is not None:
            yield _mapping([name], f"in {value_label(other)}", functools.partial(Tensor.to, dtype=other))


def other_indices(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    """Repeats, -1, and the call's integers, such as `ignore_index`. Offsets, which are sorted, stay so."""
    integers = {value: name for name, value in arguments.by_parameter().items() if type(value) is int}
    for name, tensor in _indices(trial, arguments).items():
        if tensor.numel() > 2:
            yield _mapping([name], "with repeats", _with_repeats)
        if not _is_offsets(tensor):
            for value, source in ({-1: ""} | integers).items():
                if abs(value) <= torch.iinfo(tensor.dtype).max:
                    description = f"holding {value}" + (f", which is {source}" if source else "")
                    yield _mapping([name], description, functools.partial(_holding, value))


def _is_offsets(tensor: Tensor) -> bool:
    """Whether it rises from 0, as cumulative lengths do. An `arange` is a list of indices."""
    if tensor.ndim != 1 or len(tensor) < 3 or int(tensor[0]) != 0:
        return False
    steps = tensor.diff()
    return bool((steps >= 0).all() and (steps != 1).any())


def _with_repeats(tensor: Tensor) -> Tensor:
    """Every third element, from the second on, repeats the one before. The last stays."""
    flat = tensor.flatten().clone()
    flat[1:-1:3] = flat[:-2:3]
    return flat.view(tensor.shape)


def _holding(value: int, tensor: Tensor) -> Tensor:
    flat = tensor.flatten().clone()
    flat[len(flat) > 1 :: 3] = value
    return flat.view(tensor.shape)


def conjugate_views(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    names = [name for name, tensor in _operands(arguments).items() if tensor.is_complex()]
    for chosen in each_then_all(names):
        yield _mapping(chosen, "as a conjugate view", Tensor.conj)


def moderate_shifts(trial: Trial, arguments: Arguments) -> Iterator[Change]:
    operands = _operands(arguments)
    for name in arguments.reals(trial.proxy.spec.pinned):
        for shift in _SHIFTS[: None if trial.full else 1] if name in operands else ():
            yield _mapping([name], f"shifted by {shift}", functools.partial(moved, shift))


# The changes of each kind, and whether `pinned` keeps an argument from them.
ARGUMENTS: dict[str, tuple[Changes, bool]] = {
    "scalar": (other_scalars, True),
    "none": (none_for_optional, False),
    "broadcast": (broadcast_operands, False),
    "dtype": (another_dtype, False),
    "index": (other_indices, True),
    "conjugate": (conjugate_views, False),
    "shift": (moderate_shifts, True),
}
