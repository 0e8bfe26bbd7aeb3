"""The `torch_compile` backend: the reference under torch.compile, with static shapes, never eager."""

import functools
import os
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from opbench._compat.dispatcher import dispatch_mode_count
from opbench._compat.trees import pytree
from opbench.dispatch import REFERENCE, OpsProxy
from opbench.dispatch.devices import virtual_device
from opbench.jit.host_compiler import find_compiler

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
# On older cards Inductor skips a graph with bfloat16, and Triton cannot compile this fp8.
_LEAST_CAPABILITY = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}


def register_torch_compile(proxy: OpsProxy, result_dtypes: Sequence[torch.dtype] = ()) -> None:
    """Add the backend `torch_compile`. It is checked and timed, and serves only pinned or tuned calls.

    It declines a dtype that the GPU is too old for. `result_dtypes` names any that no argument shows.
    """
    loader = functools.partial(_load, proxy._table()[REFERENCE].loader)
    proxy.register_lazy(
        "torch_compile",
        loader,
        checker=functools.partial(_accepts, tuple(result_dtypes)),
        static_checker=True,
        automatic=False,
        compiles_per_shape=True,
    )


def _accepts(result_dtypes: Sequence[torch.dtype], /, *args: Any, **kwargs: Any) -> bool | str:
    if not dispatch_mode_count:
        return str(dispatch_mode_count)
    if dispatch_mode_count():  # so a tuned call goes to the next backend under a profiler
        return "it would have run eagerly under this dispatch mode"
    leaves = pytree.tree_leaves((args, kwargs))
    on_gpu = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
    if not on_gpu:
        return True
    named = [leaf for leaf in leaves if isinstance(leaf, torch.dtype)]
    found = torch.cuda.get_device_capability(on_gpu[0].device)
    for dtype in (*(tensor.dtype for tensor in on_gpu), *named, *result_dtypes):
        if found < (least := _LEAST_CAPABILITY.get(dtype, found)):
            return "compiling {} needs compute capability {}.{}, and this GPU has {}.{}".format(
                dtype, *least, *found
            )
    return not virtual_device() or "Inductor's kernels need a real GPU"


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
        key = (torch.is_grad_enabled(), *map(_cache_key, args), _cache_key(kwargs) if kwargs else None)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = _compile(self._reference)
        return compiled(*args, **kwargs)


def _cache_key(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else value.layout
        return value.shape, strides, value.dtype, value.get_device(), value.requires_grad
    if isinstance(value, (list, tuple)):
        return tuple(map(_cache_key, value))
    if isinstance(value, dict):
        return tuple((name, _cache_key(item)) for name, item in value.items())
    return value if isinstance(value, Hashable) else type(value).__name__


def _compile(reference: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        # Dynamo folds this test away. It runs only if something makes Dynamo step aside.
        if not torch.compiler.is_dynamo_compiling():
            raise RuntimeError(
                "torch.compile would have run eagerly: it is switched off, a dispatch mode is active, "
                "or Inductor skipped the graph, as it does bfloat16 below compute capability 8.0"
            )
        return reference(*args, **kwargs)

    # Dynamo's cache hangs on the code object, so each function needs its own.
    own = types.FunctionType(traced.__code__.replace(), traced.__globals__, closure=traced.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)
