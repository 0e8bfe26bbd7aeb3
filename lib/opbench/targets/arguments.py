"""An op's arguments, with a name for every tensor, and copies that keep their memory layout."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch import OpsProxy
from opbench.dispatch.spec import argument_names
from opbench.tensors import is_dense, map_tensors, storage_words

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def is_real(tensor: Tensor) -> bool:
    """Whether it is floating point, other than fp8, which is a storage format and counts as an integer."""
    return tensor.is_floating_point() and tensor.element_size() > 1


class Arguments:
    """`args`, and in `tensors` each tensor inside them by a name such as `x` or `weights[0]`."""

    def __init__(self, args: Sequence[Any], parameters: Sequence[str]) -> None:
        self.args = tuple(args)
        self.parameters = [*parameters, *(f"argument {i}" for i in range(len(parameters), len(args)))]
        self.tensors: dict[str, Tensor] = {}
        self._parameter_of: dict[str, str] = {}
        for parameter, value in zip(self.parameters, args, strict=False):
            for path, leaf in pytree.tree_flatten_with_path(value)[0]:
                if isinstance(leaf, Tensor):
                    name = parameter + pytree.keystr(path)
                    self.tensors[name], self._parameter_of[name] = leaf, parameter

    @classmethod
    def of(cls, proxy: OpsProxy, args: Sequence[Any]) -> "Arguments":
        return cls(args, argument_names(proxy._pytorch_fallback))

    def within(self, parameters: Iterable[str]) -> list[str]:
        """The tensors that make up these parameters."""
        return [name for name, parameter in self._parameter_of.items() if parameter in parameters]

    def reals(self, excluding: Iterable[str] = ()) -> list[str]:
        excluded = self.within(excluding)
        return [name for name, tensor in self.tensors.items() if is_real(tensor) and name not in excluded]

    def replace(self, tensors: Mapping[str, Tensor]) -> "Arguments":
        made = copy.copy(self)  # the names stay, and finding them again is slow
        made.tensors = self.tensors | dict(tensors)
        ordered = iter(made.tensors.values())
        made.args = tuple(_with_tensors(value, ordered) for value in self.args)
        return made

    def map(self, change: Callable[[Tensor], Tensor], names: Iterable[str] | None = None) -> "Arguments":
        return self.replace(
            {name: change(self.tensors[name]) for name in (self.tensors if names is None else names)}
        )

    def copy(self) -> "Arguments":
        return self.replace(copy_tensors(self.tensors))

    def appended(self, parameter: str, value: Any) -> "Arguments":
        return Arguments((*self.args, value), (*self.parameters[: len(self.args)], parameter))

    def differences(self, other: "Arguments") -> set[str]:
        """The tensors whose layout or memory is not that of `other`'s."""
        pairs = {name: (tensor, other.tensors[name]) for name, tensor in self.tensors.items()}
        return {
            name
            for name, (a, b) in pairs.items()
            if _layout(a) != _layout(b) or not torch.equal(storage_words(a), storage_words(b))
        }

    def overwrite(self, other: "Arguments", names: Iterable[str]) -> None:
        """Take `other`'s values. Addresses and version counters stay, so a cache cannot tell."""
        for name in names:
            storage_words(self.tensors[name]).copy_(storage_words(other.tensors[name]))

    def can_take_values_of(self, other: "Arguments") -> bool:
        mine, theirs = pytree.tree_leaves(self.args), pytree.tree_leaves(other.args)
        same_names = self.tensors.keys() == other.tensors.keys()
        return same_names and len(mine) == len(theirs) and all(map(_interchangeable, mine, theirs))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    if not is_dense(tensor):
        return tensor.dtype, tensor.layout
    memory = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), memory


def _interchangeable(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return is_dense(a) and _layout(a) == _layout(b)
    return a is b or (isinstance(a, _PLAIN) and isinstance(b, _PLAIN) and a == b)


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return next(tensors)
    return value if isinstance(value, (int, float, str)) else map_tensors(lambda _: next(tensors), value)


def copy_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Detached copies with the same strides, offsets and surroundings. Views of one storage stay so."""
    storages: dict[int, Any] = {}
    copies = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized:
            copies[name] = tensor.detach().clone()
            continue
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages or not storage.nbytes():
            if storage.nbytes() == tensor.nbytes and _is_plain(tensor):  # the usual case, in fewer steps
                copies[name] = tensor.detach().clone()
                storages[storage.data_ptr()] = copies[name].untyped_storage()
                continue
            storages[storage.data_ptr()] = storage_bytes(tensor).clone().untyped_storage()
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        blank.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
        copies[name] = blank.conj() if tensor.is_conj() else blank
    return copies


def _is_plain(tensor: Tensor) -> bool:
    """Whether a clone has the same type, strides and bytes."""
    return type(tensor) is Tensor and is_dense(tensor) and tensor.numel() > 0 and tensor.is_contiguous()


def storage_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equality in which NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided:
        return same_bits(a.to_dense(), b.to_dense())
    if not a.is_floating_point():
        return torch.equal(a, b)
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.detach().view(integer), b.detach().view(integer))


def with_gradients(proxy: OpsProxy, args: Sequence[Any]) -> tuple[Any, ...]:
    """`args`, with `requires_grad` on every input that the op differentiates."""
    arguments = Arguments.of(proxy, args)
    return arguments.map(lambda t: t.detach().requires_grad_(), arguments.reals(proxy.spec.constants)).args
