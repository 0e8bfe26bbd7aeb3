"""Checks of structure, metadata, mutation and aliasing. Each `require_` function raises a Fault."""

from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments, same_bits, storage_bytes
from opbench.targets.cases import value_label
from opbench.validation.passes import Pass, Results
from opbench.validation.rule import Fault

KINDS = ("mutation", "aliasing", "global state", "metadata")  # of faults that say nothing of the values


def require_same_structure(actual: Results, usual: Results) -> None:
    if actual.keys() != usual.keys():
        got, wanted = (", ".join(results) or "nothing" for results in (actual, usual))
        raise Fault("structure", f"it returns {got}, where the reference returns {wanted}")


def require_same_kind(name: str, actual: Any, usual: Any) -> None:
    # A tensor subclass could put off its work until the comparison.
    plain = isinstance(usual, Tensor) and type(actual) in (Tensor, torch.nn.Parameter)
    if not plain and type(actual) is not type(usual):
        got, wanted = type(actual).__name__, type(usual).__name__
        raise Fault("structure", f"{name} is a {got}, where the reference gives a {wanted}")
    if isinstance(usual, Tensor):
        for attribute in ("shape", "dtype", "device", "layout"):
            got, wanted = (_show(getattr(tensor, attribute)) for tensor in (actual, usual))
            if got != wanted:
                reason = f"{name} has {attribute} {got}, where the reference has {wanted}"
                raise Fault("metadata", reason, subject=f"{attribute} of {name}")


def is_only_wider(actual: Any, usual: Any) -> bool:
    """Whether `actual` has another dtype, and casting it to that of `usual` would show its values fairly."""
    if not (isinstance(actual, Tensor) and isinstance(usual, Tensor)) or actual.dtype == usual.dtype:
        return False
    return not actual.is_floating_point() or actual.itemsize > usual.itemsize


def _show(value: Any) -> str:
    return str(tuple(value)) if isinstance(value, torch.Size) else value_label(value)


def require_untouched(
    given: Mapping[str, Tensor],
    originals: Mapping[str, Tensor],
    by: str,
    *,
    exempt: Collection[str] = (),
    subject: str = "inputs",
) -> None:
    """Require that `given` still equals `originals`, its source, down to the memory around each view."""
    kept = {name: (tensor, originals[name]) for name, tensor in given.items() if name not in exempt}
    for name, (now, before) in kept.items():
        if now.layout == torch.strided and (now.shape, now.stride()) != (before.shape, before.stride()):
            raise Fault("mutation", f"{by} changes the shape or strides of {name}", subject=name)
    if written := [name for name, pair in kept.items() if not same_bits(*pair)]:
        now, before = kept[written[0]]
        reason = f"{by} overwrites {' and '.join(written)}, which the reference leaves alone"
        raise Fault(
            "mutation", reason, excess=(now.detach().float() != before.float()) * 10.0, subject=subject
        )
    _require_surroundings_untouched(given, originals, by, exempt)


def _require_surroundings_untouched(
    given: Mapping[str, Tensor], originals: Mapping[str, Tensor], by: str, written: Collection[str]
) -> None:
    for name, tensor in given.items():
        if not address(tensor) or tensor.untyped_storage().nbytes() == tensor.nbytes:
            continue
        now, before = storage_bytes(tensor), storage_bytes(originals[name])
        if now.shape != before.shape or torch.equal(now, before):  # resized, or cloned for autograd
            continue
        changed = now != before
        for other in written:
            if other in given and address(given[other]) == address(tensor):
                _bytes_of(given[other], changed).fill_(False)
        if changed.any():
            reason = f"{by} writes outside {name}, into the tensor that it is a view of"
            raise Fault("mutation", reason, subject=f"around {name}")


def require_not_reassigned(arguments: Arguments, by: str, *, exempt: Collection[str]) -> None:
    """Require that lists, dicts and objects hold what they did. A backend may add attributes of its own."""
    for name in arguments.reassigned(added=False):
        if name not in exempt:
            raise Fault("mutation", f"{by} changes {name}, which the reference leaves alone", subject=name)


def require_no_new_aliases(run: Pass, reference: Pass, *, exempt: Collection[str]) -> None:
    allowed = _aliases(reference)
    for first, second in _aliases(run):
        if (first, second) not in allowed and second not in exempt:
            reason = f"{first} shares memory with {second}, and the reference's does not"
            raise Fault(
                "aliasing", reason, subject="inputs" if second in run.arguments.tensors else "outputs"
            )


def _aliases(run: Pass) -> list[tuple[str, str]]:
    outputs = {
        name: value for name, value in run.returned.items() if isinstance(value, Tensor) and address(value)
    }
    inputs = run.arguments.tensors
    pairs = [(a, b) for a in outputs for b in inputs if address(outputs[a]) == address(inputs[b])]
    # Outputs may be disjoint parts of one allocation, so for them sharing a storage is not enough.
    return pairs + [(a, b) for a, b in combinations(outputs, 2) if _overlap(outputs[a], outputs[b])]


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else 0


def _overlap(a: Tensor, b: Tensor) -> bool:
    if address(a) != address(b):
        return False
    marks = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool, device=a.device)
    _bytes_of(a, marks).fill_(True)
    return bool(_bytes_of(b, marks).any())


def _bytes_of(tensor: Tensor, marks: Tensor) -> Tensor:
    """Of `marks`, which has one for each byte of the storage, those that `tensor` covers."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)
