"""The op of two modules that the user has built. Only copies of them are ever called."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from opbench.dispatch import REFERENCE, OpsProxy
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.runners import Ready
from opbench.dispatch.signatures import signature_of
from opbench.errors import UsageError
from opbench.targets.arguments import is_real
from opbench.targets.examples import Examples
from opbench.targets.keywords import Call, read_call
from opbench.targets.modules import weights
from opbench.targets.modules.pair import CANDIDATE_SIDE, REFERENCE_SIDE, SELF, ModuleCall, Pair, Side
from opbench.targets.objects import held_tensors, map_held
from opbench.targets.sources import CANDIDATE


def module_behind(function: Any) -> nn.Module | None:
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, nn.Module))
    return inner if isinstance(inner, nn.Module) else None


def with_weights(proxy: OpsProxy) -> OpsProxy:
    """`proxy`, or for a module against a module, an op whose first argument holds their weights."""
    backend = proxy.backends.get(CANDIDATE)
    if backend is None or not backend.origins:
        return proxy
    reference, candidate = module_behind(proxy._pytorch_fallback), module_behind(backend.origins[0])
    if reference is None or candidate is None:
        return proxy
    spec = proxy.spec
    factory = _Factory(spec.inputs, reference, candidate)
    if factory.lacking and not factory.lacks_only_constants:  # it may hold them in a form of its own
        note = f"compared with the weights that it has, which are not cast or checked: {factory.lacking}"
        proxy.spec = dataclasses.replace(spec, note=note)
        return proxy
    proxy.spec = dataclasses.replace(spec, note=factory.lacking and f"incomplete: {factory.lacking}")
    spec = dataclasses.replace(
        spec,
        inputs=factory,
        dtypes=(_main_dtype(reference),) if factory.takes_only_integers else spec.dtypes,
        pinned=(SELF, *spec.pinned),
        flops=_without_weights(spec.flops),
        bytes_moved=_without_weights(spec.bytes_moved),
    )
    made = FunctionOp(ModuleCall(REFERENCE_SIDE, signature_of(reference.forward)), spec, proxy.name)
    call = ModuleCall(CANDIDATE_SIDE, signature_of(candidate.forward))
    vars(call)["__wrapped__"] = candidate
    made._backends = {
        CANDIDATE: dataclasses.replace(
            backend, loader=Ready(call), checker=_without_weights(backend.checker), origins=(call,)
        ),
        REFERENCE: made.backends[REFERENCE],
    }
    vars(made)["explain"] = proxy.explain
    return made


def _without_weights(function: Any) -> Any:
    if function is None:
        return None

    def call(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(call)["__signature__"] = signature_of(ModuleCall("", signature_of(function)))
    return call


class _Factory:
    """Puts the weights before what the `given` factory makes."""

    def __init__(self, given: Any, reference: nn.Module, candidate: nn.Module) -> None:
        self.given, self.__wrapped__ = given, given
        self._reference, self._candidate = reference, candidate
        own, theirs = (weights.weights_of(each, aliases=True) for each in (candidate, reference))
        if lazy := [name for name, each in (own | theirs).items() if nn.parameter.is_lazy(each)]:
            raise UsageError(f"the weight {lazy[0]} is not initialised: call the lazy module once first")
        first_names = {id(tensor): name for name, tensor in weights.weights_of(reference).items()}
        pairs = weights.pair_up(own, theirs)
        self._pairs = {mine: first_names[id(theirs[name])] for mine, name in pairs.items()}
        self._transposed = {
            mine for mine, name in pairs.items() if weights.is_transpose(own[mine], theirs[name])
        }
        self._unpaired = [name for name in first_names.values() if name not in self._pairs.values()]
        spare = {name: each for name, each in own.items() if name not in pairs}
        lost = [name for name in self._unpaired if not self._is_provided_for(name, theirs[name])]
        self.lacking = _no_place_for(lost[0], theirs[lost[0]], spare) if lost else ""
        # A weight that is left out agrees while it is all ones or zeros, so it gets telling values too.
        self.lacks_only_constants = all(theirs[name].unique().numel() == 1 for name in lost)
        self._unchanged = [name for name in self._unpaired if name not in lost]
        self.takes_only_integers = isinstance(given, Examples) and not given.dtype.is_floating_point
        self._latest: tuple[Any, Pair] | None = None

    def _is_provided_for(self, name: str, weight: Tensor) -> bool:
        """A buffer needs no place, nor does a parameter whose values are part of a fused weight."""
        if name not in dict(self._reference.named_parameters()):
            return True
        held = [each.detach().flatten() for each in held_tensors(self._candidate) if is_real(each)]
        return any(
            len(each) >= weight.numel()
            and each.unique().numel() > 1
            and torch.isin(weight.detach().to(each), each).all()
            for each in held
        )

    def __call__(self, dtype: torch.dtype, device: str, /, **sizes: Any) -> Call:
        made = self.given(self.given.dtype if self.takes_only_integers else dtype, device, **sizes)
        if self._latest is None or self._latest[0] != (dtype, device):
            self._latest = None  # its memory is needed
            self._latest = (dtype, device), self._pair(dtype, device)
        pair = self._latest[1]
        call = read_call(made, _on_copies(pair, self._reference))
        if device != "cpu" and all(tensor.is_cpu for tensor in held_tensors(call)):  # it ignores `device`
            call = map_held(lambda tensor: tensor.to(device), call)
        return Call((pair.weights(), *call.args), call.kwargs)

    def _pair(self, dtype: torch.dtype, device: str) -> Pair:
        with weights.seeded():
            reference = _private_copy(self._reference)
            theirs = weights.weights_of(reference)
            for name, values in weights.telling_values(reference).items():
                if name not in self._unchanged:
                    theirs[name].copy_(values)
            _place(reference, dtype, device)
        counters = [name for name in self._unpaired if name.endswith(weights.COUNTER)]
        build = functools.partial(self._build_candidate, dtype, device)
        return Pair(reference, build, unjudged=counters, untrained=self._unpaired)

    def _build_candidate(self, dtype: torch.dtype, device: str, theirs: Mapping[str, Tensor]) -> Side:
        with weights.seeded():
            candidate = _place(_private_copy(self._candidate), dtype, device)
            own = weights.weights_of(candidate, aliases=True)
            for mine, name in self._pairs.items():
                own[mine].copy_(
                    theirs[name].t() if mine in self._transposed else theirs[name].view_as(own[mine])
                )
            return Side(candidate, self._pairs, theirs, self._transposed)


def _no_place_for(name: str, weight: Tensor, spare: Mapping[str, Tensor]) -> str:
    listed = ", ".join(f"{key} {tuple(each.shape)}" for key, each in spare.items()) or "none"
    wanted = f"{name} {tuple(weight.shape)}"
    return f"it has no place for the reference's weight {wanted}; its spare weights are: {listed}"


def _on_copies(pair: Pair, reference: nn.Module) -> Callable[..., Any]:
    """The reference as the user would call it."""

    def call(*args: Any) -> Any:
        return pair(REFERENCE_SIDE, map_held(torch.clone, pair.weights()), args, {})

    vars(call)["__signature__"] = signature_of(reference.forward)
    return call


def _main_dtype(module: nn.Module) -> torch.dtype:
    reals = (each.dtype for each in weights.weights_of(module).values() if is_real(each))
    return next(reals, torch.float32)


def _place(module: nn.Module, dtype: torch.dtype, device: str) -> nn.Module:
    """Move it, and cast the weights that have the dtype of its first. A float32 norm's may stay."""
    main = _main_dtype(module)
    for weight in weights.weights_of(module).values() if dtype.is_floating_point else ():
        weight.data = weight.data.to(dtype if weight.dtype == main else weight.dtype)
    return module.to(device)


def _private_copy(module: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    try:
        made = copy.deepcopy(module, copies)
    except (
        Exception
    ):  # it holds an extension, a lock or a tensor with a graph, which are then shared or cloned
        copies = {}
        made = map_held(lambda t: copies.setdefault(id(t), _clone(t)), module, copies)
    for old, new in zip(module.parameters(), made.parameters(), strict=True):
        new.requires_grad_(old.requires_grad)  # a scripted module's copy forgets it
    for part in made.modules():
        for name, value in vars(part).items():
            if isinstance(value, FunctionType):
                vars(part)[name] = _closed_over_copies(value, copies)
    return made


def _clone(tensor: Tensor) -> Tensor:
    values = tensor.detach().clone()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _closed_over_copies(function: FunctionType, copies: Mapping[int, Any]) -> Callable[..., Any]:
    """For an attribute such as `lambda x: x * self.weight`, which would go on using the user's module."""
    cells = function.__closure__ or ()
    try:
        moved = [CellType(copies[id(c.cell_contents)]) if id(c.cell_contents) in copies else c for c in cells]
    except ValueError:  # an empty cell
        return function
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(moved))
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    return made
