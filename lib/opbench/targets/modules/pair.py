"""Two private modules of one dtype and device, each called with the weights that an argument holds."""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opbench._compat.modules import buffers_of, parameters_of
from opbench._compat.validation import version_of
from opbench.dispatch.signatures import signature_of
from opbench.targets.arguments import Weights
from opbench.targets.modules.weights import weights_of
from opbench.targets.objects import comparable, leaves, map_held

SELF = "self"  # the name of the argument that holds the weights
REFERENCE_SIDE, CANDIDATE_SIDE = "reference", "candidate"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class _Place:
    """Where a module keeps one of the reference's weights, and in what form."""

    name: str  # the reference's
    store: Any
    key: str
    own: Tensor  # what stands there between calls
    is_buffer: bool
    trains: bool
    is_transposed: bool
    is_converted: bool  # it needs its own memory, or another shape, strides or dtype than the reference's

    def value_for(self, weight: Tensor) -> Tensor:
        if weight.requires_grad and not self.trains:
            weight = weight.detach()
        if not self.is_converted:
            return weight
        if not (weight.requires_grad or self.is_buffer):
            return self.own
        memory = self.own if self.is_buffer else torch.empty_like(self.own)
        return memory.copy_(weight.t() if self.is_transposed else weight.view_as(self.own))


class Side:
    """One module. `pairs` maps the names of its weights to those of `weights`, whose values they hold.

    A module that `keeps_addresses`, as one that captures a CUDA graph must, gets values and not tensors.
    """

    def __init__(
        self,
        module: nn.Module,
        pairs: Mapping[str, str],
        weights: Mapping[str, Tensor],
        transposed: Collection[str] = (),
        keeps_addresses: bool = False,
    ) -> None:
        self.module, self.places = module, []
        own = weights_of(module, aliases=True)
        paired = {id(own[mine]): mine for mine in pairs}
        for part in module.modules():
            for store, is_buffer in ((parameters_of(part), False), (buffers_of(part), True)):
                for key, tensor in store.items():
                    if mine := paired.get(id(tensor)):
                        name, turned = pairs[mine], mine in transposed
                        is_converted = keeps_addresses or turned or _form(tensor) != _form(weights[name])
                        flags = is_buffer, tensor.requires_grad, turned, is_converted
                        self.places.append(_Place(name, store, key, tensor, *flags))
            if isinstance(part, nn.RNNBase):  # they are flat already, and it would move the arguments' memory
                vars(part)["flatten_parameters"] = lambda: None
        for tensor in own.values():
            tensor.requires_grad_(False)
        self._buffers = [place for place in self.places if place.is_buffer]
        self._holder: Callable[[], Weights | None] = lambda: None
        self._parts = [part for part in module.modules() if not isinstance(part, nn.RNNBase)]
        self._at_first = self._copied(self.attributes())

    def call(self, weights: Weights, args: Any, kwargs: Any) -> Any:
        """Call the module on `weights`, which get any buffer that it reassigns."""
        tensors = vars(weights)
        if self._holder() is not weights:
            # They stay until the argument goes: a backward may run the module again.
            self._holder = weakref.ref(weights, self._unload)
            for place in self.places:
                place.store[place.key] = place.value_for(tensors[place.name])
        result = self.module(*args, **kwargs)
        for place in self._buffers:
            buffer = place.store[place.key]
            if place.is_converted:
                buffer = (buffer.t() if place.is_transposed else buffer).to(tensors[place.name], copy=True)
                buffer = buffer.reshape_as(tensors[place.name])
            tensors[place.name] = buffer
        return result

    def _unload(self, _: Any) -> None:
        for place in self.places:
            place.store[place.key] = place.own

    def attributes(self) -> list[dict[str, Any]]:
        """What each submodule keeps besides weights and submodules."""
        return [{k: v for k, v in vars(part).items() if k not in _OF_EVERY_MODULE} for part in self._parts]

    def attribute_leaves(self) -> list[tuple[str, Any]]:
        return list(leaves(self.attributes(), seen=set(map(id, self.module.modules()))))

    def reset(self) -> None:
        """Put the attributes back as they were before any call."""
        for part, now, first in zip(
            self._parts, self.attributes(), self._copied(self._at_first), strict=True
        ):
            for name in now:
                del vars(part)[name]
            vars(part).update(first)

    def _copied(self, attributes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return map_held(lambda t: t.detach().clone(), attributes, {id(m): m for m in self.module.modules()})


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()


class Pair:
    """`build(weights)` gives the candidate's side. It runs in its first call, so a failure there is its own.

    `unjudged` names buffers that each side keeps to itself.
    """

    def __init__(
        self,
        reference: nn.Module,
        build: Callable[[Mapping[str, Tensor]], Side],
        unjudged: Collection[str] = (),
        untrained: Collection[str] = (),
    ) -> None:
        self.tensors = {name: t for name, t in weights_of(reference).items() if name not in unjudged}
        self.frozen = {name for name, t in self.tensors.items() if not t.requires_grad or name in untrained}
        self.reference = Side(reference, {name: name for name in self.tensors}, self.tensors)
        self._build = build
        self._keeps_state: bool | None = None  # in attributes that are no buffers

    @functools.cached_property
    def candidate(self) -> Side:
        return self._build(self.tensors)

    def weights(self) -> Weights:
        """The op's first argument. Detaching shows the weights to a mode that measures the case."""
        return Weights(self, {name: tensor.detach() for name, tensor in self.tensors.items()})

    def __call__(self, which: str, weights: Weights, args: Any, kwargs: Any) -> Any:
        side: Side = getattr(self, which)
        if self._keeps_state:
            side.reset()
        elif self._keeps_state is None and side is self.reference:
            before = side.attribute_leaves()
            versions = _outline(before)
            result = side.call(weights, args, kwargs)
            self._keeps_state = versions != _outline(side.attribute_leaves())
            return result
        return side.call(weights, args, kwargs)


def _outline(found: list[tuple[str, Any]]) -> list[Any]:
    return [
        (path, (id(leaf), version_of(leaf)) if isinstance(leaf, Tensor) else repr(comparable(leaf)))
        for path, leaf in found
    ]


class ModuleCall:
    """Calls one side of its first argument's pair. Both go through this, so its cost favours neither."""

    def __init__(self, which: str, forward: inspect.Signature | None) -> None:
        self.which = which
        first = inspect.Parameter(SELF, inspect.Parameter.POSITIONAL_ONLY)
        forward = forward or signature_of(nn.Module().forward)
        assert forward is not None
        self.__signature__ = inspect.Signature([first, *forward.parameters.values()])

    def __call__(self, weights: Weights, /, *args: Any, **kwargs: Any) -> Any:
        return weights.pair(self.which, weights, args, kwargs)
