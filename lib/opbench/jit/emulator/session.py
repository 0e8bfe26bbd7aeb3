"""`emulate()`, which runs GPU kernel launches on the CPU, and the budget that limits their size."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from opbench.dispatch import Declined
from opbench.import_hooks import after_import
from opbench.jit.emulator.patching import patched
from opbench.tensors import tensors_in

CUDA_BLOCKS_PER_PROGRAM = 32  # a compiled CUDA block costs far less than an interpreted Triton program


class OverBudget(Declined):
    """A launch has more programs than `max_programs` allows."""


@dataclass(eq=False)
class Emulation:
    max_programs: int | None
    launches: int = 0
    refused: int = 0  # launches that were over the budget


_budgets: list[Emulation] = []
_open: list[Emulation] = []  # those of `emulate()`
_patches = ExitStack()
_lock = threading.RLock()


def current() -> Emulation | None:
    return _open[-1] if _open else None


@contextmanager
def emulate(max_programs: int | None = None) -> Iterator[Emulation]:
    """Inside the block, Triton kernels and `CudaKernel`s that are given CPU tensors run on the CPU.

    It holds for every thread of the process. The yielded object counts emulated `.launches`.
    A launch of more than `max_programs` Triton programs, or 32 times as many CUDA blocks, raises
    `Declined`. A fault that the emulator detects raises `KernelFault`.
    """
    with budget(max_programs) as emulation:
        with _lock:
            if not _open:  # waiting for Triton spares its import to blocks that never need it
                _patches.callback(after_import("triton", _patch_triton))
            _open.append(emulation)
        try:
            yield emulation
        finally:
            with _lock:
                _open.remove(emulation)
                if not _open:
                    _patches.close()


@contextmanager
def budget(max_programs: int | None) -> Iterator[Emulation]:
    """Limit and count emulated launches as `emulate()` does. Alone, it lets no kernel take CPU tensors."""
    emulation = Emulation(max_programs)
    with _lock:
        _budgets.append(emulation)
    try:
        yield emulation
    finally:
        with _lock:
            _budgets.remove(emulation)


def admit_triton(kernel: str, programs: int) -> None:
    _admit(kernel, programs, "Triton programs", 1)


def admit_cuda(kernel: str, blocks: int) -> None:
    _admit(kernel, blocks, "CUDA blocks", CUDA_BLOCKS_PER_PROGRAM)


def _admit(kernel: str, count: int, unit: str, per_program: int) -> None:
    """Count a launch in every open budget, or raise OverBudget."""
    with _lock:
        for emulation in _budgets:
            if emulation.max_programs is not None and count > emulation.max_programs * per_program:
                limit = emulation.max_programs * per_program
                emulation.refused += 1
                raise OverBudget(
                    f"over the emulation budget: {kernel} launches {count} {unit}, above {limit}"
                )
        for emulation in _budgets:
            emulation.launches += 1


def _patch_triton() -> None:
    from triton import KernelInterface

    from opbench._compat.triton_internals import WHY_UNAVAILABLE

    if WHY_UNAVAILABLE:
        declining = _declining_on_cpu(KernelInterface.__getitem__, WHY_UNAVAILABLE)
        _patches.enter_context(patched([(KernelInterface, "__getitem__", declining)]))
    else:
        from opbench.jit.emulator import triton_launch

        _patches.enter_context(triton_launch.intercepted())


def _declining_on_cpu(launcher: Any, why: str) -> Any:
    def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            raise Declined(why)
        return launcher(kernel, grid)(*args, **kwargs)

    return lambda kernel, grid: functools.partial(launch, kernel, grid)
