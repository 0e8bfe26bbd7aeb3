"""Triton's driver for the virtual GPU.

A launch takes Triton's own path: it binds and specialises the arguments, and looks for a compiled kernel.
That kernel then runs in the emulator, and its machine code is made only for a caller that asks about it.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from opbench._compat import triton_internals as internals
from opbench._compat.cuda import DEVICE_TYPE
from opbench.virtual import streams
from opbench.virtual.card import CARD, unsupported
from opbench.virtual.triton_kernels import compile_lazily

_FAILED = [math.inf] * 3  # the quantiles of a configuration that does not compile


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
    internals.compiler.compile = compile_lazily
    internals.interpreter.InterpretedFunction.run = _run_interpreted
    internals.wrap_config_trial(_until_one_compiles)
    _tune_without_times(internals.Autotuner)


def _tune_without_times(autotuner: Any) -> None:
    prune = autotuner.prune_configs

    def prune_configs(self: Any, kwargs: Any) -> Any:
        self._has_winner = False
        return prune(self, kwargs)

    autotuner.prune_configs = prune_configs
    # A real card may share the cache folder, and must not inherit a choice that was made here.
    autotuner.check_disk_cache = lambda self, key, configs, tune: bool(tune())


def _until_one_compiles(trial: Any) -> Any:
    """Let the autotuner take the first configuration that compiles, after one trial launch."""

    def bench(self: Any, *args: Any, **kwargs: Any) -> list[float]:
        if self._has_winner or trial(self, *args, **kwargs) == _FAILED:
            return _FAILED
        self._has_winner = True
        return [0.0] * 3

    return bench


class _Driver:
    def __init__(self) -> None:
        self.utils, self.launcher_cls = _Utils(), Launcher
        self.get_current_device, self.set_current_device = torch.cuda.current_device, torch.cuda.set_device
        self.get_device_capability = torch.cuda.get_device_capability

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return internals.GPUTarget("cuda", CARD.capability, CARD.warp_size)

    def get_current_stream(self, device: int | None = None) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return _run_untimed

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(CARD.L2_cache_size, dtype=torch.uint8, device="cuda")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()


class _Utils:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": CARD.shared_memory_per_block_optin,
            "max_num_regs": CARD.regs_per_multiprocessor,
            "multiprocessor_count": CARD.multi_processor_count,
            "warpSize": CARD.warp_size,
            "sm_clock_rate": CARD.clock_rate,
            "mem_clock_rate": CARD.memory_clock_rate,
            "mem_bus_width": CARD.memory_bus_width,
        }

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[int, ...]:
        """Handles of a module and a function, then the cubin's registers, spills and most threads."""
        cuobjdump = internals.knobs.nvidia.cuobjdump.path
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            usage = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
        registers, stack = (int(re.findall(rf"{field}:(\d+)", usage)[-1]) for field in ("REG", "STACK"))
        return 1, 1, registers, stack // 4, CARD.max_threads_per_block

    def unload_module(self, module: int) -> None:
        pass


class Launcher:
    """Runs one specialisation of a kernel. Triton calls it as it calls its own `CudaLauncher`."""

    def __init__(self, source: Any, metadata: Any = None) -> None:
        self.source = source

    def __call__(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        if not hasattr(self.source, "fn"):
            raise unsupported("a Triton kernel that was compiled from its IR")
        kernel, given = self.source.fn, rest[5:]  # the function, two kinds of metadata and two hooks
        if len(given) != len(kernel.arg_names):
            raise TypeError(f"{kernel.__name__} takes {len(kernel.arg_names)} arguments, not {len(given)}")
        arguments = dict(zip(kernel.arg_names, given, strict=True))
        for index, (name, value) in enumerate(arguments.items()):
            if (index,) in self.source.constants:  # compiled in, whatever is passed now
                arguments[name] = self.source.constants[index,]
            elif isinstance(value, int) and str(self.source.signature[name]).startswith("*"):
                raise unsupported(f"an address in place of a tensor, as {name} of {kernel.__name__}")
        with streams.Stream(stream_id=stream, device_index=0, device_type=DEVICE_TYPE):
            _launch(kernel.fn, arguments, (x, y, z))


def _launch(function: Callable[..., Any], arguments: dict[str, Any], grid: Sequence[int]) -> None:
    from opbench.jit.emulator import triton_launch

    for name, tensor in triton_launch.tensors_of(arguments):
        if not (tensor.is_cuda or tensor.is_pinned() or not tensor.numel()):
            raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
    streams.launch(*triton_launch.prepare(function, arguments, grid))


def _run_interpreted(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """Replaces the launch under TRITON_INTERPRET, which checks no address and misreads bfloat16."""
    from opbench.jit.emulator import triton_launch

    if not warmup:
        streams.launch(*triton_launch.prepare_call(kernel, args, kwargs, grid))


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
