"""The errors of building and of emulating a kernel."""

import torch

from opbench.dispatch import Declined
from opbench.errors import BrokenSource


class BuildError(RuntimeError):
    """A kernel could not be built. The message is the compiler's, or names the missing tool."""


class CompileError(BuildError, BrokenSource):
    """The compiler rejected the source."""


class WrongDtype(TypeError):
    """A tensor of `dtype` was passed for a pointer to another type."""

    def __init__(self, message: str, dtype: torch.dtype | None = None) -> None:
        super().__init__(message)
        self.dtype = dtype


class KernelFault(RuntimeError):
    """An emulated kernel did something that is undefined on a GPU."""


class OffsetOverflow(KernelFault):
    """A 32-bit integer wrapped, and became part of an address."""


class Unsupported(Declined):
    """A kernel needs something that the emulator does not implement."""

    def __str__(self) -> str:
        return f"not supported by the emulator: {super().__str__()}"
