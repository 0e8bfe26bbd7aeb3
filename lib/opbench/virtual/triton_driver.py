"""Triton's driver for the virtual GPU."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton

from opbench import architectures
from opbench._compat import triton_internals as internals
from opbench._compat.cuda import DEVICE_TYPE
from opbench.jit.emulator.triton_autotune import untimed
from opbench.jit.emulator.triton_compile import twin_of
from opbench.jit.emulator.triton_launch import Driver, Launcher, NamedTensors, compile_for_emulator
from opbench.virtual import streams
from opbench.virtual.card import CARD, unsupported


def install() -> None:
    """Patch Triton for the virtual GPU. If it lacks a name that this needs, every launch is refused."""
    internals.set_default_driver(triton.runtime.driver, _Driver())
    triton.testing.do_bench = triton.testing.do_bench_cudagraph = _run_untimed
    triton.testing.Mark.run = _skip_benchmark
    if why := internals.WHY_UNAVAILABLE:

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise unsupported(why)

        triton.KernelInterface.__getitem__ = triton.JITFunction.run = refuse
        return
    internals.compiler.compile = compile_for_emulator
    internals.InterpretedFunction.run = lambda kernel, /, *args, **kwargs: twin_of(kernel).run(
        *args, **kwargs
    )
    tuner = internals.Autotuner
    setattr(tuner, internals.CONFIG_TRIAL, untimed(getattr(tuner, internals.CONFIG_TRIAL)))
    # A real card may share the cache folder, and must not inherit a choice that was made here.
    tuner.check_disk_cache = lambda self, key, configs, tune: bool(tune())


class _Launcher(Launcher):
    def submit(self, run: Callable[[], None], tensors: NamedTensors, stream: int) -> None:
        for name, tensor in tensors:
            if not (tensor.is_cuda or tensor.is_pinned() or not tensor.numel()):
                raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
        with streams.Stream(stream_id=stream, device_index=0, device_type=DEVICE_TYPE):
            streams.launch(run, [tensor for _, tensor in tensors])


class _Driver(Driver):
    launcher_cls = _Launcher

    def __init__(self) -> None:
        super().__init__(architectures.emulated())
        self.set_current_device = torch.cuda.set_device
        self.get_device_capability = torch.cuda.get_device_capability

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def get_current_stream(self, device: int | None = None) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: int) -> dict[str, int]:
        clocks = {"sm_clock_rate": CARD.clock_rate, "mem_clock_rate": CARD.memory_clock_rate}
        return super().get_device_properties(device) | clocks | {"mem_bus_width": CARD.memory_bus_width}

    def get_benchmarker(self) -> Callable[..., Any]:
        return _run_untimed

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(CARD.L2_cache_size, dtype=torch.uint8, device="cuda")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()


def _skip_benchmark(mark: Any, *args: Any, **kwargs: Any) -> None:
    """In place of a `perf_report`'s `run`, which would emulate its large shapes for hours to plot nothing."""
    print(f"{mark.fn.__name__} is not run: the virtual GPU gives no times.", file=sys.stderr)


def _run_untimed(function: Callable[[], Any], *args: Any, **options: Any) -> float | list[float]:
    """In place of `do_bench`: one call, and NaN for each time."""
    function()
    quantiles = options.get("quantiles") or ()
    if options.get("return_mode") == "all" and not quantiles:
        return [math.nan]
    return [math.nan] * len(quantiles) if len(quantiles) > 1 else math.nan
