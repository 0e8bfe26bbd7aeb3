"""`emulate()`: the switch that sends GPU kernel launches to the CPU."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opbench import architectures
from opbench._compat.cuda import on_cuda_extension
from opbench.dispatch import Declined
from opbench.import_hooks import after_import
from opbench.jit.emulator.patching import patched
from opbench.jit.emulator.session import Emulation, blocks, budget, lock, opened
from opbench.tensors import tensors_in

_patches = ExitStack()


@contextmanager
def emulate(max_programs: int | None = None, *, arch: str | None = None) -> Iterator[Emulation]:
    """Inside the block, Triton kernels and `CudaKernel`s that are given CPU tensors run on the CPU.

    It holds for every thread of the process. The yielded object counts emulated `.launches`.
    A launch of more than `max_programs` Triton programs, or 32 times as many CUDA blocks, raises
    `Declined`, as does an instruction that is not implemented. A fault raises `KernelFault`.
    Kernels are compiled for `arch`: "sm_80", "sm_89" or "sm_90".
    Without a card, loading a CUDA extension here switches the virtual GPU on, and it takes CPU tensors.
    """
    with budget(max_programs) as emulation:
        emulation.architecture = architectures.emulated(arch) if arch else None
        with lock:
            if not opened:  # waiting for Triton spares its import to blocks that never need it
                _patches.callback(after_import("triton", _patch_triton))
                _watch_extensions()
            opened.append(emulation)
        try:
            yield emulation
        finally:
            with lock:
                opened.remove(emulation)
                if not opened:
                    _patches.close()


@functools.cache
def _watch_extensions() -> None:
    def load(options: dict[str, Any], build: Callable[[], Any]) -> Any:
        if not (opened and blocks()):
            return build()
        from opbench.virtual.startup import load_extension_on_demand

        return load_extension_on_demand(options, build)

    on_cuda_extension(load)


def _patch_triton() -> None:
    from triton import KernelInterface

    from opbench._compat.triton_internals import WHY_UNAVAILABLE

    if WHY_UNAVAILABLE:
        declining = _declining_on_cpu(KernelInterface.__getitem__, WHY_UNAVAILABLE)
        _patches.enter_context(patched([(KernelInterface, "__getitem__", declining)]))
    else:
        from opbench.jit.emulator import triton_on_cpu

        _patches.enter_context(triton_on_cpu.intercepted())


def _declining_on_cpu(launcher: Any, why: str) -> Any:
    def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            raise Declined(why)
        return launcher(kernel, grid)(*args, **kwargs)

    return lambda kernel, grid: functools.partial(launch, kernel, grid)
