"""Tell a backend's own guard, which rejects an input on purpose, from any other exception."""

import dis
import functools
import mmap
import re
import sys
from pathlib import Path
from types import TracebackType

from opbench.jit.errors import BuildError, KernelFault, WrongDtype

# Whoever raises these reports a fault, and rejects nothing.
_NEVER = (MemoryError, OSError, ArithmeticError, ImportError, SystemError, KernelFault, BuildError)
_OF_TORCH_CHECK = (RuntimeError, ValueError, TypeError, IndexError, NotImplementedError)
# Triton's messages for the least size of tl.dot, and for the largest block.
_TRITON_LIMITS = ("Input shapes should have", "exceeds triton maximum tensor numel")
_PHRASE, _SHORTEST = 4, 10  # words; characters
_NO_EXTENSION = re.compile(r"/torch/(lib/|_C)|-packages/(triton|nvidia)/|virtual.GPU|PTX.emulator")
_USES_TORCH = frozenset([b"_ZN3c10"])  # a symbol of its C++ library
_FRAMEWORKS = {"torch", "triton", "numpy", "opbench", *sys.stdlib_module_names}


def is_guard(error: BaseException | None) -> bool:
    """Whether `error` comes from the backend's `assert`, `raise` or TORCH_CHECK, or Triton rejects a size."""
    if error is None or isinstance(error, _NEVER):
        return False
    if isinstance(error, WrongDtype) or _is_rejected_by_triton(error):
        return True
    passes_on = error.__cause__ or (error.__context__ and not error.__suppress_context__)
    if passes_on or "CUDA error" in str(error):
        return False
    if (place := _innermost_own(error.__traceback__)) is None:
        return False
    if dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS":
        return True
    if place.tb_next and place.tb_next.tb_frame.f_code.co_name.startswith(("_check", "_assert")):
        return place.tb_next.tb_frame.f_globals.get("__name__") == "torch"
    return type(error) in _OF_TORCH_CHECK and _is_worded_in_an_extension(str(error).partition("\n")[0])


def _is_rejected_by_triton(error: BaseException) -> bool:
    """Whether it is a static assertion, a limit on a block's size, or every configuration pruned."""
    while type(error).__name__ == "CompilationError" and error.__cause__:  # one for each call on the way
        error = error.__cause__
    if type(error).__name__ in ("CompileTimeAssertionFailure", "OutOfResources", "AutotunerError"):
        return True
    return any(limit in str(error) for limit in _TRITON_LIMITS)


def _innermost_own(place: TracebackType | None) -> TracebackType | None:
    own = None
    while place is not None:
        module = place.tb_frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in _FRAMEWORKS or module.startswith("opbench.ops."):
            own = place
        place = place.tb_next
    return own


def _is_worded_in_an_extension(message: str) -> bool:
    """Whether a compiled extension holds a phrase of `message`. An error that it passes on is PyTorch's."""
    words = message.split()
    phrases = {" ".join(words[at : at + _PHRASE]) for at in range(max(len(words) - _PHRASE, 0) + 1)}
    phrases |= {part.strip() for part in re.split(r"[\d\[\]()]", message) if len(part.split()) > 1}
    phrases = {phrase for phrase in phrases if len(phrase) >= _SHORTEST}
    # A short message must be a whole string literal, up to its first number if it has one.
    phrases |= {f"{text}\0" for text in (message, re.split(r"\d", message)[0]) if len(text) > 3}
    telling = frozenset(phrase.encode(errors="replace") for phrase in phrases)
    return bool(telling) and any(_holds(library, telling) for library in _extensions())


def _extensions() -> list[str]:
    """The shared libraries of this process that the user built, and installed ones that link to torch."""
    loaded = set(re.findall(r" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    installed = ("/usr/lib", "/lib", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    return [
        path
        for path in loaded
        if not _NO_EXTENSION.search(path)
        and (_holds(path, _USES_TORCH) if path.startswith(installed) or "-packages/" in path else True)
    ]


@functools.lru_cache(maxsize=4096)
def _holds(library: str, phrases: frozenset[bytes]) -> bool:
    with Path(library).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return any(contents.find(phrase) >= 0 for phrase in phrases)
