"""The open emulations, and the budgets that limit and count their launches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opbench.dispatch import Declined

CUDA_BLOCKS_PER_PROGRAM = 32  # a compiled CUDA block costs far less than an interpreted Triton program


class OverBudget(Declined):
    """A launch has more programs than `max_programs` allows."""


@dataclass(eq=False)
class Emulation:
    max_programs: int | None
    launches: int = 0
    refused: int = 0  # launches that were over the budget


_budgets: list[Emulation] = []
opened: list[Emulation] = []  # those of `emulate()`
lock = threading.RLock()


def current() -> Emulation | None:
    return opened[-1] if opened else None


@contextmanager
def budget(max_programs: int | None) -> Iterator[Emulation]:
    """Limit and count emulated launches as `emulate()` does. Alone, it lets no kernel take CPU tensors."""
    emulation = Emulation(max_programs)
    with lock:
        _budgets.append(emulation)
    try:
        yield emulation
    finally:
        with lock:
            _budgets.remove(emulation)


def admit_triton(kernel: str, programs: int) -> None:
    _admit(kernel, programs, "Triton programs", 1)


def admit_cuda(kernel: str, blocks: int) -> None:
    _admit(kernel, blocks, "CUDA blocks", CUDA_BLOCKS_PER_PROGRAM)


def _admit(kernel: str, count: int, unit: str, per_program: int) -> None:
    """Count a launch in every open budget, or raise OverBudget."""
    with lock:
        for emulation in _budgets:
            if emulation.max_programs is not None and count > emulation.max_programs * per_program:
                limit = emulation.max_programs * per_program
                emulation.refused += 1
                raise OverBudget(
                    f"over the emulation budget: {kernel} launches {count} {unit}, above {limit}"
                )
        for emulation in _budgets:
            emulation.launches += 1
