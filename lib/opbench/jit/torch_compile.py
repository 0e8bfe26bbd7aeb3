"""The `torch_compile` backend: the reference under torch.compile, with static shapes, never eager."""

import functools
import os
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from opbench.dispatch import REFERENCE, OpsProxy
from opbench.jit.host_compiler import find_compiler

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")


def register_torch_compile(proxy: OpsProxy) -> None:
    """Add the backend `torch_compile`. It is checked and timed, and serves only pinned or tuned calls."""
    loader = functools.partial(_load, proxy._table()[REFERENCE].loader)
    proxy.register_lazy(
        "torch_compile",
        loader,
        checker=_accepts,
        static_checker=True,
        automatic=False,
        compiles_per_shape=True,
    )


def _accepts(*args: Any, **kwargs: Any) -> bool | str:
    """So that a tuned call falls through to the next backend under a profiler's mode."""
    return not torch._C._len_torch_dispatch_stack() or "it would have run eagerly under this dispatch mode"


def _load(load_reference: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    for switch in _SWITCHES:
        if os.environ.get(switch) == "1":
            raise RuntimeError(f"{switch}=1 switches torch.compile off")
    if not torch.cuda.is_available():
        find_compiler()
    return _CompiledPerShape(load_reference())


class _CompiledPerShape:
    """Compiles a separate function for each kind of call.

    Dynamo keeps eight variants of a function and then gives up, and searches them one by one.
    With one function each, no sweep reaches the limit and no timing depends on the sweep's order.
    """

    def __init__(self, reference: Callable[..., Any]) -> None:
        self._reference = reference
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = (torch.is_grad_enabled(), *map(_kind, args), _kind(kwargs) if kwargs else None)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = _compile(self._reference)
        return compiled(*args, **kwargs)


def _kind(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else value.layout
        return value.shape, strides, value.dtype, value.get_device(), value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple(map(_kind, value))
    if isinstance(value, dict):
        return tuple((name, _kind(item)) for name, item in value.items())
    return value if isinstance(value, Hashable) else type(value).__name__


def _compile(reference: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        # Dynamo folds this test away. It runs only if something makes Dynamo step aside.
        if not torch.compiler.is_dynamo_compiling():
            raise RuntimeError(
                "torch.compile would have run eagerly: it is switched off, or a dispatch mode is active"
            )
        return reference(*args, **kwargs)

    # Dynamo's cache hangs on the code object, so each function needs its own.
    own = types.FunctionType(traced.__code__.replace(), traced.__globals__, closure=traced.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)
