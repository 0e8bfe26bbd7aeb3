"""An op's arguments, with a name for every tensor, and copies that keep their memory layout."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opbench.dispatch import OpsProxy
from opbench.targets.keywords import names_of
from opbench.targets.objects import PLAIN, comparable, leaves, map_held
from opbench.tensors import is_dense, storage_words


def is_real(tensor: Tensor) -> bool:
    """Whether it is floating point, other than fp8, which is a storage format and counts as an integer."""
    return tensor.is_floating_point() and tensor.element_size() > 1


class Weights:
    """The argument that stands for a module under test. Its attributes are the weights, by their names."""

    __slots__ = ("__dict__", "__weakref__", "pair")

    def __init__(self, pair: Any, tensors: Mapping[str, Tensor]) -> None:
        self.pair = pair
        vars(self).update(tensors)

    def __repr__(self) -> str:
        return "<the modules' weights>"


class Arguments:
    """`args`, and in `tensors` each tensor inside them by a name such as `x`, `sizes[0]` or `cache.k`.

    `weights` names those that belong to a module. A call may change the lists, dicts and objects in `args`,
    so call on the result of `replace`, `map` or `copy`, which make new ones, as they were at first.
    """

    def __init__(self, args: Sequence[Any], parameters: Sequence[str]) -> None:
        self.args = tuple(args)
        self.parameters = [*parameters, *(f"argument {i}" for i in range(len(parameters), len(args)))]
        self.tensors: dict[str, Tensor] = {}
        self.weights: set[str] = set()
        self._frozen: set[str] = set()  # the weights that take no gradient
        self._parameter_of: dict[str, str] = {}
        self._name_at: dict[str, str] = {}  # by path: within an argument's objects, a tensor has one name
        for parameter, value in zip(self.parameters, args, strict=False):
            self._name_tensors(parameter, value)
        self._nested = [i for i, value in enumerate(args) if not isinstance(value, (Tensor, *PLAIN))]
        self._at_first = {i: map_held(lambda tensor: tensor, args[i]) for i in self._nested}
        self._first_state = self.state()

    def _name_tensors(self, parameter: str, value: Any) -> None:
        first_names: dict[int, str] = {}
        for path, leaf in leaves(value, parameter):
            if isinstance(leaf, Tensor):
                is_held = "." in path.removeprefix(parameter)
                name = self._name_at[path] = first_names.setdefault(id(leaf), path) if is_held else path
                self.tensors[name], self._parameter_of[name] = leaf, parameter
        if isinstance(value, (Weights, nn.Module)):
            frozen = value.pair.frozen if isinstance(value, Weights) else dict(value.named_buffers())
            self.weights.update(first_names.values())
            self._frozen.update(f"{parameter}.{name}" for name in frozen)

    @classmethod
    def of(cls, proxy: OpsProxy, args: Sequence[Any]) -> "Arguments":
        return cls(args, names_of(proxy._pytorch_fallback))

    def within(self, parameters: Iterable[str]) -> list[str]:
        """The tensors that make up these parameters."""
        return [name for name, parameter in self._parameter_of.items() if parameter in parameters]

    def reals(self, excluding: Iterable[str] = ()) -> list[str]:
        """The floating-point tensors outside these parameters, but for buffers and frozen weights."""
        excluded = {*self.within(excluding), *self._frozen}
        return [name for name, tensor in self.tensors.items() if is_real(tensor) and name not in excluded]

    def replace(self, tensors: Mapping[str, Tensor]) -> "Arguments":
        made = copy.copy(self)  # the names stay, and finding them again is slow
        made.tensors = self.tensors | dict(tensors)
        ordered = map(made.tensors.__getitem__, self._name_at.values())
        made.args = tuple(
            map_held(lambda _: next(ordered), self._at_first.get(index, value))
            for index, value in enumerate(self.args)
        )
        return made

    def state(self) -> dict[str, Any]:
        """The tensors and plain values that the lists, dicts and objects hold now, by path."""
        found = (pair for i in self._nested for pair in leaves(self.args[i], self.parameters[i]))
        return {path: value for path, leaf in found if (value := comparable(leaf)) is not ...}

    def now(self, names: Iterable[str]) -> dict[str, Any]:
        """What stands at each of these paths after a call. None where nothing does."""
        state = self.state() if (names := list(names)) else {}
        return {
            name: state.get(name, None if name in self._first_state else self.tensors.get(name))
            for name in names
        }

    def reassigned(self, *, added: bool = True) -> list[str]:
        """The paths at which a call has put another value or removed one, and those that it `added`."""
        state = self.state()
        first = {
            path: self.tensors[self._name_at[path]] if path in self._name_at else value
            for path, value in self._first_state.items()
        }
        changed = [path for path in first if path not in state or not _same_value(first[path], state[path])]
        return changed + [path for path in state if added and path not in first]

    def map(self, change: Callable[[Tensor], Tensor], names: Iterable[str] | None = None) -> "Arguments":
        return self.replace(
            {name: change(self.tensors[name]) for name in (self.tensors if names is None else names)}
        )

    def copy(self) -> "Arguments":
        return self.replace(copy_tensors(self.tensors))

    def by_parameter(self) -> dict[str, Any]:
        return dict(zip(self.parameters, self.args, strict=False))

    def with_values(self, values: Mapping[str, Any]) -> "Arguments":
        """The same arguments, with other values for these parameters."""
        pairs = zip(self.parameters, self.args, strict=False)
        return Arguments([values.get(name, value) for name, value in pairs], self.parameters)

    def appended(self, parameter: str, value: Any) -> "Arguments":
        return Arguments((*self.args, value), (*self.parameters[: len(self.args)], parameter))

    def differences(self, other: "Arguments") -> set[str]:
        """The tensors whose layout or memory is not that of `other`'s, and what has been reassigned."""
        pairs = {name: (tensor, other.tensors[name]) for name, tensor in self.tensors.items()}
        return {*self.reassigned(added=False)} | {
            name
            for name, (a, b) in pairs.items()
            if _layout(a) != _layout(b) or not torch.equal(storage_words(a), storage_words(b))
        }

    def overwrite(self, other: "Arguments", names: Iterable[str]) -> None:
        """Take `other`'s values. Addresses and version counters stay, so a cache cannot tell."""
        for name in names:
            storage_words(self.tensors[name]).copy_(storage_words(other.tensors[name]))

    def can_take_values_of(self, other: "Arguments") -> bool:
        mine, theirs = ([leaf for _, leaf in leaves(each.args)] for each in (self, other))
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
    return a is b or (isinstance(a, PLAIN) and isinstance(b, PLAIN) and a == b)


def _same_value(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.device == b.device and same_bits(a, b))
    return a is b or (type(a) is type(b) and a == b)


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
