"""Build a solution with its problem's weights, also where its constructor derives something from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks

from opbench._compat.dispatcher import DispatchMode
from opbench.targets.modules import weights
from opbench.tensors import is_dense, tensors_in

_OVERWRITES = {"fill_", "zero_", "copy_", "uniform_", "normal_", "random_", "bernoulli_"}  # its first operand


@dataclass
class Built:
    model: nn.Module
    pairs: dict[str, str]  # the problem's name for each of its weights that has one
    transposed: set[str]
    derives: bool  # its constructor computes with the weights


@dataclass
class _Made:
    """A weight that the constructor registered, whether or not the model keeps it."""

    owner: nn.Module
    key: str
    tensor: Tensor


def build_like(
    initial: Mapping[str, Tensor], final: Mapping[str, Tensor], build: Callable[[], nn.Module]
) -> Built:
    """A new model, with the `final` weights of a problem whose constructor gave it the `initial` ones.

    A constructor that reads a weight runs again, and then finds the final values there as it reads.
    """
    model, made, read = _watched(build, lambda _, tensor: _holders(tensor, initial))
    sources = _sources(model, made, read, initial)
    if changed := {index: name for index, name in sources.items() if final[name] is not initial[name]}:

        def hand_over(index: int, tensor: Tensor) -> list[str]:
            if index not in changed or not weights.holds(tensor, initial[changed[index]]):
                return []
            tensor.copy_(final[changed[index]].view_as(tensor))
            return [changed[index]]

        model, made, _ = _watched(build, hand_over)
    own = weights.weights_of(model, aliases=True)
    with weights.seeded():
        for index, name in sources.items():  # one that was only viewed
            if weights.holds(made[index].tensor, initial[name]):
                made[index].tensor.copy_(final[name].view_as(made[index].tensor))
        # Of what it derives from a weight, only a plain copy stands for it.
        derived = {name: final[name] for name in sources.values()}
        copies = weights.pair_up(own, derived).items()
        pairs = {mine: name for mine, name in copies if _has_values(own[mine], final[name])}
        spare = {mine: each for mine, each in own.items() if mine not in pairs and mine not in derived}
        pairs |= weights.pair_up(spare, {name: each for name, each in initial.items() if name not in derived})
        before = dict(initial) | derived
        transposed = {mine for mine, name in pairs.items() if weights.is_transpose(own[mine], before[name])}
        for mine, name in pairs.items():
            own[mine].copy_(final[name].t() if mine in transposed else final[name].view_as(own[mine]))
    return Built(model, pairs, transposed, derives=any(index in read for index in sources))


def _has_values(own: Tensor, weight: Tensor) -> bool:
    return weights.holds(own, weight) or weights.is_transpose(own, weight)


def _holders(tensor: Tensor, initial: Mapping[str, Tensor]) -> list[str]:
    return [name for name, weight in initial.items() if weights.holds(tensor, weight)]


def _sources(
    model: nn.Module, made: list[_Made], read: Mapping[int, list[str]], initial: Mapping[str, Tensor]
) -> dict[int, str]:
    """The problem's weight that each of `made` held when the constructor read it or dropped it."""
    own = weights.weights_of(model, aliases=True)
    kept = set(map(id, own.values()))
    held = {i: _holders(each.tensor, initial) for i, each in enumerate(made) if id(each.tensor) not in kept}
    held |= read
    prefixes = {id(part): prefix for prefix, part in model.named_modules()}
    names = {i: f"{prefixes.get(id(made[i].owner), '?')}.{made[i].key}".lstrip(".") for i in held}
    sources = {index: names[index] for index in held if names[index] in held[index]}
    # Many weights of ones look alike. The others take them in order, but for those that their names claim.
    claimed = {name for name in initial if name in own and weights.holds(own[name], initial[name])}
    taken, settled = {*sources.values(), *claimed}, {id(own[name]) for name in claimed}
    for index, each in enumerate(made if held.keys() - sources.keys() else ()):
        if index in sources or id(each.tensor) in settled:
            continue
        if free := [name for name in held.get(index) or _holders(each.tensor, initial) if name not in taken]:
            taken.add(free[0])
            sources |= {index: free[0]} if index in held else {}
    return sources


def _watched(
    build: Callable[[], nn.Module], on_read: Callable[[int, Tensor], list[str]]
) -> tuple[nn.Module, list[_Made], dict[int, list[str]]]:
    """The model, the weights that it registered, and for each one read, the first answer of `on_read`."""
    mode = _Reads(on_read)
    with (
        weights.seeded(),
        hooks.register_module_parameter_registration_hook(mode.register),
        hooks.register_module_buffer_registration_hook(mode.register),
        mode,
    ):
        return build(), mode.made, mode.read


class _Reads(DispatchMode):
    def __init__(self, on_read: Callable[[int, Tensor], list[str]]) -> None:
        super().__init__()
        self.made: list[_Made] = []
        self.read: dict[int, list[str]] = {}
        self._on_read = on_read
        self._index_of: dict[int, int] = {}  # by the address of its memory
        self._memories: list[Any] = []  # held, so that no address is reused

    def register(self, owner: nn.Module, key: str, tensor: Tensor | None) -> None:
        if tensor is not None and is_dense(tensor) and self._index(tensor) is None and tensor.numel():
            self._index_of[tensor.untyped_storage().data_ptr()] = len(self.made)
            self.made.append(_Made(owner, key, tensor))
            self._memories.append(tensor.untyped_storage())

    def _index(self, tensor: Tensor) -> int | None:
        return self._index_of.get(tensor.untyped_storage().data_ptr()) if is_dense(tensor) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        operands = tensors_in((args[name in _OVERWRITES :], kwargs))
        for tensor in () if func.is_view or name.endswith("_like") or name.startswith("new_") else operands:
            index = self._index(tensor)
            if index is None or index in self.read:
                continue
            if names := self._on_read(index, self.made[index].tensor):
                self.read[index] = names
        return func(*args, **(kwargs or {}))
