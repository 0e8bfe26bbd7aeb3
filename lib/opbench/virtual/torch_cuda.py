"""Make `torch.cuda` answer for the virtual GPU, by replacing the bindings beneath its public functions."""

import itertools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from opbench.import_hooks import after_import
from opbench.virtual import streams, triton_driver
from opbench.virtual.card import CARD, UNSUPPORTED, unsupported
from opbench.virtual.library import runtime

_CUDA_RELEASE = "13.0"  # stated where torch is a CPU build


class VirtualGpu:
    """What `opbench.dispatch.devices.virtual_device` gives."""

    capability = CARD.capability

    def __init__(self) -> None:
        self.torch_cuda_release = torch.version.cuda  # the build's own
        self.owner: int | None = None  # the process that started it
        self.memory_fraction = 1.0
        self.sync_debug_mode = 0

    @property
    def operations(self) -> int:
        """Kernels and copies so far."""
        return runtime.operations()

    def launch(self, kernel: Callable[[], None], tensors: Sequence[torch.Tensor]) -> None:
        streams.launch(kernel, tensors)

    def start(self) -> None:
        self.owner = os.getpid()
        torch.cuda._tls.is_initializing = True  # making a generator would start it again
        generator = torch.Generator("cuda")
        torch.cuda.default_generators = (generator,)  # type: ignore[assignment]
        runtime.start(generator._cdata)  # type: ignore[attr-defined]

    def limit_memory(self, fraction: float, device: int = 0) -> None:
        self.memory_fraction = fraction
        runtime.limit_memory(int(fraction * CARD.total_memory))

    def set_sync_debug_mode(self, mode: int) -> None:
        self.sync_debug_mode = mode
        runtime.set_sync_debug_mode(mode)

    def memory_info(self, device: int) -> tuple[int, int]:
        return max(0, int(self.memory_fraction * CARD.total_memory) - runtime.allocated()), CARD.total_memory


def install(library: str) -> None:
    """Give this process the virtual GPU, for good. No card may be in use."""
    runtime.load(library)
    runtime.install()
    gpu = VirtualGpu()
    gpu.limit_memory(1.0)
    vars(torch._C).update(_bindings(gpu), __getattr__=_missing_binding)
    vars(torch.cuda).update(_cuda_names(gpu))
    vars(torch.cuda.streams).update(Stream=streams.Stream, Event=streams.Event)
    pools = itertools.count(1)
    vars(torch.cuda.graphs).update(
        CUDAGraph=streams.CUDAGraph,
        _cuda_isCurrentStreamCapturing=torch._C._cuda_isCurrentStreamCapturing,
        _graph_pool_handle=lambda: (0, next(pools)),
    )
    torch.cuda.nvtx._nvtx = _Ignoring()  # type: ignore[attr-defined, assignment]
    torch.version.cuda = torch.version.cuda or _CUDA_RELEASE
    torch.backends.cudnn.is_available = torch.backends.cudnn.is_acceptable = _false
    _profile_the_host_only()
    _serve_storages()
    after_import("triton", triton_driver.install)
    after_import("cuda.bindings.driver", _serve_context_events)
    after_import("torch.utils.cpp_extension", _refuse_cuda_extensions)
    after_import("torch._inductor.scheduler", _refuse_inductor)


def _bindings(gpu: VirtualGpu) -> dict[str, Any]:
    """For `torch._C`. Dynamo hashes these, so none may be a ctypes function."""
    return {
        "_cuda_init": gpu.start,
        "_cuda_getDeviceCount": lambda: 1,
        "_cuda_getDevice": lambda: 0,
        "_cuda_setDevice": _exchange_device,
        "_cuda_getArchFlags": lambda: f"sm_{CARD.capability}",
        "_cuda_canDeviceAccessPeer": lambda device, peer: False,
        "_cuda_synchronize": lambda: runtime.synchronize(),
        "_cuda_sleep": lambda cycles: runtime.sleep(cycles / (1e3 * CARD.clock_rate)),
        "_cuda_getCurrentStream": lambda device: (runtime.current_stream(), 0, streams.CUDA),
        "_cuda_getCurrentRawStream": lambda device: runtime.current_stream(),
        "_cuda_getDefaultStream": lambda device: (0, 0, streams.CUDA),
        "_cuda_setStream": lambda stream_id, **_: runtime.set_stream(stream_id),
        "_cuda_isCurrentStreamCapturing": lambda: runtime.is_capturing(),
        "_cuda_set_sync_debug_mode": gpu.set_sync_debug_mode,
        "_cuda_get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": lambda device: runtime.reset_peak(),
        "_cuda_setMemoryFraction": gpu.limit_memory,
        "_cuda_getMemoryFraction": lambda device: gpu.memory_fraction,
        "_cuda_getAllocatorBackend": lambda: "native",
        **dict.fromkeys(
            (
                *("_cuda_emptyCache", "_host_emptyCache", "_cuda_ipc_collect"),
                *("_cuda_resetAccumulatedMemoryStats", "_cuda_clearCublasWorkspaces"),
                *("_can_use_flash_attention", "_can_use_mem_efficient_attention", "_can_use_cudnn_attention"),
            ),
            _false,
        ),
    }


def _cuda_names(gpu: VirtualGpu) -> dict[str, Any]:
    """For `torch.cuda`, which copied some bindings as it was imported."""
    return {
        "_opbench_virtual_gpu": gpu,
        "_cached_device_count": 1,
        "_is_in_bad_fork": lambda: gpu.owner not in (None, os.getpid()),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo needs two functions
        "_get_device_properties": lambda device: CARD,
        "_cudart": types.SimpleNamespace(
            cudaMemGetInfo=gpu.memory_info,
            cudaProfilerStart=_false,
            cudaProfilerStop=_false,
            cudaError=types.SimpleNamespace(success=0),
        ),
        "memory_summary": lambda *_, **__: (
            f"{runtime.allocated():,} bytes allocated, {runtime.peak():,} at most"
        ),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": streams.CUDAGraph,
    }


def _missing_binding(name: str) -> NoReturn:
    limit = f"{UNSUPPORTED}torch._C.{name}"
    raise AttributeError(
        limit if name.startswith("_cuda_") else f"module 'torch._C' has no attribute {name!r}"
    )


def _false(*args: Any, **kwargs: Any) -> bool:
    return False


class _Ignoring:
    def __getattr__(self, name: str) -> Callable[..., bool]:
        return _false


def _exchange_device(index: int) -> int:
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return max(index, -1)


def _memory_stats(device: int) -> dict[str, Any]:
    held = {"all": {"current": runtime.allocated(), "peak": runtime.peak()}}
    sizes = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"), held)
    return {**sizes, "num_alloc_retries": 0}


def _profile_the_host_only() -> None:
    profile: Any = torch.autograd.profiler.profile
    initialise = profile.__init__

    def without_device(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs | {"use_device": None, "use_cpu": True})

    profile.__init__ = without_device


def _serve_storages() -> None:
    """Storage's bindings go to CUDA's allocator directly, and not through an operator."""
    storage_type: Any = torch.UntypedStorage
    make, resize = storage_type.__new__, storage_type.resize_

    def new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return make(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        on_cpu = torch.empty(0, dtype=torch.uint8, device="cpu").set_(make(cls, *args, **kwargs))
        return on_cpu.to(device).untyped_storage()

    def resize_(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        runtime.resize_storage(storage._cdata, size)
        return storage

    storage_type.__new__, storage_type.resize_ = staticmethod(new), resize_


def _serve_context_events() -> None:
    """The driver's events that span all streams, with which the device clock finds work on side streams."""
    from cuda.bindings import driver

    def with_event(function: Callable[[int], Any]) -> Callable[[Any, Any], tuple[Any]]:
        return lambda context, event: (function(int(event)) or driver.CUresult.CUDA_SUCCESS,)

    driver.cuCtxGetCurrent = lambda: (driver.CUresult.CUDA_SUCCESS, driver.CUcontext(1))
    driver.cuCtxWaitEvent = with_event(runtime.all_streams_wait)
    driver.cuCtxRecordEvent = with_event(runtime.record_all_streams)


def _refuse_cuda_extensions() -> None:
    """Their launches would fail for want of a driver, which few of them notice."""
    from torch.utils import cpp_extension

    build = cpp_extension._jit_compile

    def build_unless_cuda(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        if any(str(source).endswith((".cu", ".cuh")) for source in sources):
            raise unsupported(f"the CUDA extension {name}")
        return build(name, sources, *args, **kwargs)

    cpp_extension._jit_compile = build_unless_cuda  # type: ignore[assignment]


def _refuse_inductor() -> None:
    from torch._inductor.scheduler import Scheduler

    create = Scheduler.create_backend

    def create_backend(self: Any, device: torch.device) -> Any:
        if device.type == "cuda":
            raise unsupported("torch.compile's Inductor backend")
        return create(self, device)

    Scheduler.create_backend = create_backend  # type: ignore[method-assign]
