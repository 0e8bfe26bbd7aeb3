"""The errors of building and of emulating a kernel."""

from opbench.dispatch import Declined
from opbench.errors import BrokenSource


class BuildError(RuntimeError):
    """A kernel could not be built. The message is the compiler's, or names the missing tool."""


class CompileError(BuildError, BrokenSource):
    """The compiler rejected the source."""


class KernelFault(RuntimeError):
    """An emulated kernel did something that is undefined on a GPU."""


class OffsetOverflow(KernelFault):
    """A 32-bit integer wrapped, and became part of an address."""


class Unsupported(Declined):
    """A kernel needs something that the emulator does not implement."""

    def __str__(self) -> str:
        return f"not supported by the emulator: {super().__str__()}"
