"""`opbench.replacing`: a block in which ops take over the torch functions that they declare."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opbench._compat.dispatcher import OpOverload, OpOverloadPacket
from opbench.dispatch.interface import Op
from opbench.dispatch.signatures import bind, signature_of
from opbench.dispatch.substitutions import substitute

# Takes the torch function's arguments. Returns the op's, or None to leave the call alone.
Adapter = Callable[..., tuple[Any, ...] | None]
Replacements = Mapping[Callable[..., Any], Adapter | None]

_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def replacements(given: Any) -> Replacements:
    """Turn the `replaces` option, a function, a list or a mapping, into a mapping to adapters."""
    if not isinstance(given, Mapping):
        given = dict.fromkeys(given if isinstance(given, (list, tuple)) else [] if given is None else [given])
    for function, adapter in given.items():
        if not callable(function) or not (adapter is None or callable(adapter)):
            raise TypeError(
                f"replaces takes torch functions, each with an optional adapter; got {function!r}"
            )
    return dict(given)


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return f"{module}.{name}" if (module := getattr(function, "__module__", None)) else name


class Takeover:
    """One op standing in for one torch function."""

    def __init__(self, proxy: Op, function: Callable[..., Any]) -> None:
        self.proxy: Any = proxy
        self.name = function_name(function)
        self._adapter = proxy.spec.replaces[function]
        self._takes = signature_of(self._adapter or proxy._pytorch_fallback)
        self._defaults = signature_of(function)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """The op's positional arguments, or None for a call that it cannot take."""
        if self._takes is not None:
            try:
                args, kwargs = bind(self._takes, args, self._without_idle_keywords(kwargs))
            except TypeError:
                return None
        if self._adapter is not None:
            return self._adapter(*args, **kwargs)
        return None if kwargs else args

    def _without_idle_keywords(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        # F.silu hands on inplace=False whether or not its caller wrote it.
        assert self._takes is not None
        theirs = self._defaults.parameters if self._defaults else {}
        return {
            name: value
            for name, value in kwargs.items()
            if name in self._takes.parameters or name not in theirs or value is not theirs[name].default
        }


def takeovers(proxies: Iterable[Op]) -> dict[Any, list[Takeover]]:
    found: dict[Any, list[Takeover]] = {}
    for proxy in proxies:
        for function in proxy.spec.replaces:
            found.setdefault(function, []).append(Takeover(proxy, function))
    return found


class _Replacing(TorchFunctionMode):
    def __init__(self, proxies: tuple[Op, ...]) -> None:
        super().__init__()
        self.takeovers = takeovers(proxies)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD_PASSES and hasattr(torch.overrides, "redispatch_function"):
            with self:  # a checkpoint runs its forward again in there, and must take the same path
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        for takeover in self.takeovers.get(func, ()):
            if (adapted := takeover.arguments(args, kwargs)) is not None:
                return substitute(takeover.proxy, adapted, {}, lambda: func(*args, **kwargs), takeover.name)
        return func(*args, **kwargs)


def replacing(*ops: Op) -> TorchFunctionMode:
    """A `with` block in which these ops serve this thread's calls of the functions that they replace."""
    if not ops:
        raise TypeError("name the ops that take over, as in opbench.replacing(ops.rmsnorm)")
    for op in ops:
        if not getattr(getattr(op, "spec", None), "replaces", None):
            raise ValueError(f"{op!r} replaces nothing; declare that with opbench.op(replaces=...)")
        for function in op.spec.replaces:
            if not _can_be_replaced(function):
                raise ValueError(
                    f"{op.name} cannot replace {function_name(function)}: PyTorch does not report its calls"
                )
    return _Replacing(ops)


def _can_be_replaced(function: Any) -> bool:
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        return True
    return any(function in group for group in torch.overrides.get_overridable_functions().values())
