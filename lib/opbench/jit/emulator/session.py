"""`emulate()`: the switch that sends GPU kernel launches to the CPU."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType

from opbench.dispatch import Declined

CUDA_BLOCKS_PER_PROGRAM = 32  # a compiled CUDA block costs far less than an interpreted Triton program


@dataclass(eq=False)
class Emulation:
    max_programs: int | None
    launches: int = 0

    def admit_triton(self, kernel: str, programs: int) -> None:
        _admit(kernel, programs, "Triton programs", 1)

    def admit_cuda(self, kernel: str, blocks: int) -> None:
        _admit(kernel, blocks, "CUDA blocks", CUDA_BLOCKS_PER_PROGRAM)


_open: list[Emulation] = []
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
    emulation = Emulation(max_programs)
    with _lock:
        if not _open:
            _intercept_triton()
        _open.append(emulation)
    try:
        yield emulation
    finally:
        with _lock:
            _open.remove(emulation)
            if not _open:
                _patches.close()


def _admit(kernel: str, count: int, unit: str, per_program: int) -> None:
    """Hold a launch to the budget of every open block, and count it in each."""
    with _lock:
        for emulation in _open:
            if emulation.max_programs is not None and count > emulation.max_programs * per_program:
                limit = emulation.max_programs * per_program
                raise Declined(f"over the emulation budget: {kernel} launches {count} {unit}, above {limit}")
        for emulation in _open:
            emulation.launches += 1


def _intercept_triton() -> None:
    if sys.modules.get("triton") is not None:
        _patch_triton()
    else:
        watcher = _TritonImportWatcher()
        sys.meta_path.insert(0, watcher)
        _patches.callback(sys.meta_path.remove, watcher)


def _patch_triton() -> None:
    from opbench.jit.emulator import triton_launch

    _patches.enter_context(triton_launch.intercepted())


class _TritonImportWatcher:
    """Patches Triton as soon as it is imported, which spares the import to blocks that never need it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "triton":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_patch(module: ModuleType) -> None:
            execute(module)
            if _open and module.__name__ == name:
                _patch_triton()

        spec.loader.exec_module = execute_then_patch  # type: ignore[method-assign]
        return spec
