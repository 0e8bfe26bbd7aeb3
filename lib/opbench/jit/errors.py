"""The errors of building and of emulating a kernel."""

from opbench.errors import BrokenSource


class BuildError(RuntimeError):
    """A kernel could not be built. The message is the compiler's, or names the missing tool."""


class CompileError(BuildError, BrokenSource):
    """The compiler rejected the source."""


class KernelFault(RuntimeError):
    """An emulated kernel did something that is undefined on a GPU."""
