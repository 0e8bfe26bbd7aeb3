"""The private parts of `torch.cuda` that the virtual GPU replaces. It is unavailable without one of them.

This module is loaded inside `import torch`.
"""

import functools
import inspect
import itertools
import os
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from opbench._compat import private, why_missing, wrap
from opbench._compat.watching import BUILD_EXTENSION, EXTENSIONS
from opbench.import_hooks import after_import

Decorator = Callable[[Any], Any]

_INDUCTOR = "torch._TorchCompileInductorWrapper.__call__"
_NEEDED = (
    *("torch.cuda._lazy_init", "torch.cuda._tls", "torch.cuda._cudart", "torch.cuda._is_in_bad_fork"),
    *("torch.cuda._cached_device_count", "torch.cuda._exchange_device", "torch.cuda._maybe_exchange_device"),
    *("torch.cuda.graphs._cuda_isCurrentStreamCapturing", "torch.cuda.graphs._graph_pool_handle"),
    *("torch.cuda.nvtx._nvtx", "torch.Generator._cdata", "torch.UntypedStorage._cdata", _INDUCTOR),
    "torch.UntypedStorage._new_with_weak_ptr",
)
_IGNORED_BINDINGS = (
    *("_cuda_emptyCache", "_host_emptyCache", "_cuda_ipc_collect"),
    *("_cuda_resetAccumulatedMemoryStats", "_cuda_clearCublasWorkspaces"),
    *("_can_use_flash_attention", "_can_use_mem_efficient_attention", "_can_use_cudnn_attention"),
)
DEVICE_TYPE = 1  # c10::DeviceType::CUDA


def why_unavailable() -> str:
    return why_missing(*(private(path, "it") for path in _NEEDED))


def address_of(storage_or_generator: Any) -> int:
    """The address of its C++ object."""
    return storage_or_generator._cdata


def storage_at(address: int) -> torch.UntypedStorage:
    """The storage whose live C++ object is at `address`."""
    return torch.UntypedStorage._new_with_weak_ptr(address)


def replace_bindings(gpu: Any, runtime: Any, card: Any, unsupported: str) -> None:
    """Serve `torch.cuda` from these parts of `opbench.virtual`. `unsupported` starts a limit's message."""

    def start() -> None:
        torch.cuda._tls.is_initializing = True  # making a generator would start it again
        gpu.start()

    def missing_binding(name: str) -> NoReturn:
        usual = f"module 'torch._C' has no attribute {name!r}"
        raise AttributeError(f"{unsupported}torch._C.{name}" if name.startswith("_cuda_") else usual)

    vars(torch._C).update(  # Dynamo hashes these, so none may be a ctypes function
        dict.fromkeys(_IGNORED_BINDINGS, ignore),
        __getattr__=missing_binding,
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=_exchange_device,
        _cuda_getArchFlags=lambda: f"sm_{card.capability}",
        _cuda_canDeviceAccessPeer=lambda device, peer: False,
        _cuda_synchronize=gpu.synchronize,
        _cuda_sleep=lambda cycles: runtime.sleep(cycles / (1e3 * card.clock_rate)),
        _cuda_getCurrentStream=lambda device: (runtime.current_stream(), 0, DEVICE_TYPE),
        _cuda_getCurrentRawStream=lambda device: runtime.current_stream(),
        _cuda_getDefaultStream=lambda device: (0, 0, DEVICE_TYPE),
        _cuda_setStream=lambda stream_id, **_: runtime.set_stream(stream_id),
        _cuda_isCurrentStreamCapturing=lambda: runtime.is_capturing(),
        _cuda_set_sync_debug_mode=gpu.set_sync_debug_mode,
        _cuda_get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        _cuda_memoryStats=gpu.memory_stats,
        _cuda_resetPeakMemoryStats=lambda device: runtime.reset_peak(),
        _cuda_setMemoryFraction=gpu.limit_memory,
        _cuda_getMemoryFraction=lambda device: gpu.memory_fraction,
        _cuda_getAllocatorBackend=lambda: "native",
    )
    vars(torch.cuda).update(  # it copied some bindings as it was imported
        _cached_device_count=1,
        _is_in_bad_fork=lambda: gpu.owner not in (None, os.getpid()),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two functions
        _get_device_properties=lambda device: card,
        _cudart=types.SimpleNamespace(
            cudaMemGetInfo=gpu.memory_info,
            cudaProfilerStart=ignore,
            cudaProfilerStop=ignore,
            cudaError=types.SimpleNamespace(success=0),
        ),
    )
    pools = itertools.count(1)
    vars(torch.cuda.graphs).update(
        _cuda_isCurrentStreamCapturing=torch._C._cuda_isCurrentStreamCapturing,
        _graph_pool_handle=lambda: (0, next(pools)),
    )
    vars(torch.cuda.nvtx).update(_nvtx=_IgnoringModule())


def wrap_start(decorator: Decorator) -> None:
    """Decorate the function with which torch starts CUDA, in each module that holds it."""
    for module in ("torch.cuda", "torch.cuda.memory", "torch.cuda.random"):
        wrap(f"{module}._lazy_init", decorator)


def on_cuda_extension(handle: Callable[[dict[str, Any], Callable[[], Any]], Any]) -> None:
    """Make `cpp_extension` call `handle(options, build)` for an extension that uses CUDA.

    The options are those of `load`, by name, and `build()` does what torch would have done.
    """

    def decorator(build: Any) -> Any:
        @functools.wraps(build)
        def call(*args: Any, **kwargs: Any) -> Any:
            options = inspect.signature(build).bind(*args, **kwargs).arguments
            if options["with_cuda"] or any(
                str(path).endswith((".cu", ".cuh")) for path in options["sources"]
            ):
                return handle(options, functools.partial(build, *args, **kwargs))
            return build(*args, **kwargs)

        return call

    after_import(EXTENSIONS, lambda: wrap(BUILD_EXTENSION, decorator))


def require_extension_hook(unsupported: str) -> None:
    """Let no extension build if `on_cuda_extension` has nothing to hook into."""

    def patch() -> None:
        if not private(BUILD_EXTENSION, "it"):
            for name in ("load", "load_inline"):
                wrap(f"{EXTENSIONS}.{name}", lambda _: private(BUILD_EXTENSION, f"{unsupported}an extension"))

    after_import(EXTENSIONS, patch)


def wrap_inductor_backends(decorator: Decorator, unsupported: str) -> None:
    """Decorate Inductor's `create_backend(scheduler, device)`. If that is gone, Inductor compiles nothing."""
    path = "torch._inductor.scheduler.Scheduler.create_backend"

    def unless_gone(compile_graph: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            found = private(path, f"{unsupported}Inductor")
            return (compile_graph if found else found)(*args, **kwargs)

        return call

    after_import("torch._inductor.scheduler", lambda: wrap(path, decorator))
    wrap(_INDUCTOR, unless_gone)


def ignore(*args: Any, **kwargs: Any) -> bool:
    return False


class _IgnoringModule:
    def __getattr__(self, name: str) -> Callable[..., bool]:
        return ignore


def _exchange_device(index: int) -> int:
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return max(index, -1)
