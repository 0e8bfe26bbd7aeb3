"""An op as a `torch.library` operator. Its kernel is the proxy's dispatch: no graph fixes the backend."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from opbench._compat.trees import pytree
from opbench.dispatch import batching, differentiation, torch_state
from opbench.dispatch.calls import Call, autocast_dtype, tensors_of
from opbench.dispatch.schema import Schema

if TYPE_CHECKING:
    from opbench.dispatch.proxy import OpsProxy

_CALL_OPTIONS = ("str? _backend=None", "ScalarType? _autocast=None")
# Never read. Inductor's cache is keyed by a graph's text, which this makes depend on the results' shapes.
_SHAPES = "str? _shapes=None"
_DEVICE_KEYS = (DispatchKey.CPU, DispatchKey.CUDA)


class Operator:
    """Lives as long as the process, as graphs that call it may."""

    def __init__(self, proxy: "OpsProxy", schema: Schema) -> None:
        self.proxy, self.schema = proxy, schema
        self._library = torch.library.Library(_namespace(proxy), "FRAGMENT")
        arguments = schema.declarations([*_CALL_OPTIONS, _SHAPES])
        self.overload = self._define(proxy.name, arguments, schema.results.type, self._kernel, self._fake)
        self._library.impl(self.overload, self._autograd, "Autograd", with_keyset=True)
        self._library.impl(self.overload, self._batched, "FuncTorchBatched")
        for key in torch_state.AUTOCAST_KEYS:
            self._library.impl(self.overload, functools.partial(self._autocast, key), key.name)
        if not schema.mutates:
            arguments = ["Tensor?[] _upstream", "bool[] _needed", *schema.declarations(_CALL_OPTIONS)]
            name = f"{self.overload._opname}_backward"
            self.backward = self._define(name, arguments, "Tensor[]", self._gradients, self._fake_gradients)

    def _define(
        self,
        name: str,
        arguments: list[str],
        returns: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
    ) -> torch._ops.OpOverload:
        namespace = getattr(torch.ops, self._library.ns)
        name = _free_name(namespace, name)
        self._library.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=torch.Tag.pt2_compliant_tag)
        overload = getattr(namespace, name).default
        self._library.impl(overload, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, fake, lib=self._library)
        return overload

    def __call__(self, call: Call, shapes: str | None = None) -> Any:
        """The op's result for `call`, by way of the operator."""
        keywords = call.operator_keywords() | ({"_shapes": shapes} if shapes else {})
        return self.schema.results.rebuild(self.overload(*call.args, **keywords), call.tensors)

    def _parse(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """The dispatcher leaves out what equals its default, and turns tuples into lists."""
        positional, named = [], {}
        for index, parameter in enumerate(self.schema.parameters):
            value = args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default)
            if parameter.is_tuple and value is not None:
                value = tuple(value)
            if parameter.keyword_only:
                named[parameter.name] = value
            else:
                positional.append(value)
        return Call(tuple(positional), named, kwargs.get("_backend"), kwargs.get("_autocast"))

    def by_backend(self, call: Call) -> list[Tensor]:
        if call.backend is None:
            return self._new_tensors(call.run(self.proxy._dispatch))
        return self._new_tensors(call.run(self.proxy.call_with_backend, call.backend))

    def by_reference(self, call: Call) -> list[Tensor]:
        return self._new_tensors(call.run(self.proxy._pytorch_fallback))

    def _new_tensors(self, result: Any) -> list[Tensor]:
        return self.schema.results.new([result] if isinstance(result, Tensor) else pytree.tree_leaves(result))

    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._parse(args, kwargs)
        with torch.no_grad():
            results = _owned(self.by_backend(call), call.tensors)
        for parameter, value in zip(self.schema.parameters, call.values, strict=True):
            if parameter.mutated:  # autograd must notice, and a kernel's writes do not tell it
                torch.autograd.graph.increment_version(tensors_of(value))
        return self.schema.results.pack(results)

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._parse(args, kwargs)
        with torch.no_grad(), torch_state.lenient(torch_state.fake_mode_of(call.tensors)):
            results = self.by_reference(call)
        return self.schema.results.pack([result.new_empty(result.shape) for result in results])

    def _autograd(self, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        call, below = self._parse(args, kwargs), keys & torch._C._after_autograd_keyset

        def redispatch() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(below, *args, **kwargs)

        pack = self.schema.results.pack
        if torch_state.in_forward_mode():
            return pack(self.by_reference(call))
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)):
            return redispatch()
        if below.highestPriorityTypeId() in _DEVICE_KEYS:
            # Nothing below is watching, so the backend's own autograd serves, as in a plain call.
            return pack(_owned(self.by_backend(call), call.tensors))
        if self.schema.mutates:  # the old values, which the gradient needs, would be gone
            return pack(self.by_reference(call))
        return pack(differentiation.record(self, call, redispatch))

    def _batched(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._parse(args, kwargs)
        return self.schema.results.pack(batching.batched(self, call, lambda: self.overload(*args, **kwargs)))

    def _autocast(self, key: DispatchKey, /, *args: Any, **kwargs: Any) -> Any:
        call = self._parse(args, kwargs)
        dtype = call.autocast or autocast_dtype(call.device_type)
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(key)):
            return self.overload(*args, **kwargs | {"_autocast": dtype})

    def _gradients(
        self, upstream: list[Any], needed: list[bool], /, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        call = self._parse(args, kwargs)
        gradients = differentiation.by_backend(self, call, upstream, needed)
        return _owned(gradients, [*call.tensors, *tensors_of(upstream)])

    def _fake_gradients(
        self, upstream: Any, needed: list[bool], /, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        tensors = self._parse(args, kwargs).tensors
        return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needed, strict=True) if need]


def _owned(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous and in memory of their own, whatever the backend: compiled code counts on both."""
    taken = {tensor.untyped_storage()._cdata for tensor in inputs}
    owned = []
    for result in results:
        if result.untyped_storage()._cdata in taken or result.storage_offset() or not result.is_contiguous():
            result = result.clone(memory_format=torch.contiguous_format)
        taken.add(result.untyped_storage()._cdata)
        owned.append(result)
    return owned


def _namespace(proxy: "OpsProxy") -> str:
    """One for each package, so that no order of imports changes which op a saved graph calls."""
    package = _identifier(str(proxy.__module__).partition(".")[0])
    return package if package == "opbench" else f"opbench_{package}"


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def _free_name(namespace: Any, wanted: str) -> str:
    stem = _identifier(wanted)
    name = stem = stem if stem[:1].isalpha() else f"op_{stem}"
    number = 1
    while hasattr(namespace, name):
        number += 1
        name = f"{stem}_{number}"
    return name
