"""The open emulations, and the budgets that limit and count their launches."""

import enum
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opbench import architectures
from opbench.dispatch import Declined

CUDA_BLOCKS_PER_PROGRAM = 32  # a CUDA block usually holds far fewer elements than a Triton program


class OverBudget(Declined):
    """A launch has more programs than `max_programs` allows."""


class Blocks(enum.IntEnum):
    """Which blocks of a launch are run."""

    NONE = 0  # its grid is checked, and a Triton kernel is not even compiled
    SAMPLE = 1  # a few, in which 32-bit overflows are looked for, and races are not
    ALL = 2


@dataclass(eq=False)
class Emulation:
    max_programs: int | None
    launches: int = 0
    refused: int = 0  # launches that were over the budget
    architecture: architectures.Architecture | None = None
    blocks: Blocks = Blocks.ALL
    tries_one_config: bool = False  # of an autotuned kernel
    undefined_loads: set[str] = field(default_factory=set)  # lines of Triton's masked loads without `other=`
    poisons_masked_lanes: bool = False  # of those loads, with NaN
    adds_floats_atomically: bool = False  # a launch did, so a GPU would round in another order each time


_budgets: list[Emulation] = []
opened: list[Emulation] = []  # those of `emulate()`
lock = threading.RLock()


def current() -> Emulation | None:
    return opened[-1] if opened else None


def architecture() -> architectures.Architecture:
    """What kernels on CPU tensors are compiled for."""
    chosen = (each.architecture for each in reversed(opened))
    return next(filter(None, chosen), None) or architectures.emulated()


def blocks() -> Blocks:
    return min(
        (Blocks.NONE if each.max_programs == 0 else each.blocks for each in _budgets), default=Blocks.ALL
    )


def tries_one_config() -> bool:
    return any(each.tries_one_config for each in _budgets)


def poisons_masked_lanes() -> bool:
    return any(each.poisons_masked_lanes for each in _budgets)


def note_launch(undefined_loads: Iterable[str] = (), adds_floats_atomically: bool = False) -> None:
    """Tell every open budget what the code of a launched kernel holds."""
    for emulation in list(_budgets):
        emulation.undefined_loads.update(undefined_loads)
        emulation.adds_floats_atomically |= adds_floats_atomically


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
