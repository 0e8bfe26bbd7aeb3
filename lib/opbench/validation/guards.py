"""Tell a backend's own guard, which rejects an input on purpose, from any other exception."""

import ast
import dis
import functools
import inspect
import itertools
import linecache
import sys
import textwrap
from types import BuiltinFunctionType, TracebackType
from typing import Any

from opbench.jit.errors import BuildError, KernelFault, WrongDtype

# Whoever raises these reports a fault, and rejects nothing.
_NEVER = (MemoryError, OSError, ArithmeticError, ImportError, SystemError, KernelFault, BuildError)
_OF_TORCH_CHECK = (RuntimeError, ValueError, TypeError, IndexError, NotImplementedError)
_TRITON_LIMITS = (
    "Input shapes should have",
    "exceeds triton maximum tensor numel",
)  # of tl.dot; of any block
_FRAMEWORKS = {"torch", "triton", "numpy", "opbench", *sys.stdlib_module_names}


def is_guard(error: BaseException | None) -> bool:
    """Whether `error` comes from the backend's `assert`, `raise` or TORCH_CHECK, or Triton rejects a size."""
    if error is None or isinstance(error, _NEVER):
        return False
    if isinstance(error, WrongDtype) or _is_rejected_by_triton(error):
        return True
    if error.__cause__ or error.__context__ or "CUDA error" in str(error):  # it passes on another error
        return False
    if (place := _innermost_own(error.__traceback__)) is None:
        return False
    if dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS":
        return True
    return _only_checks_or_launches(_callee(place), error)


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


def _callee(place: TracebackType) -> Any:
    """The function that this frame was calling, if the source spells it as a dotted name."""
    frame = place.tb_frame
    first, last, start, _ = next(itertools.islice(frame.f_code.co_positions(), place.tb_lasti // 2, None))
    if first is None or last is None:
        return None
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)[first - 1 : last]
    spelled = textwrap.dedent("".join(lines).encode()[start:].decode()).partition("(")[0]
    try:
        root, *attributes = ast.unparse(ast.parse(spelled)).split(".")
        return functools.reduce(getattr, attributes, (frame.f_globals | dict(frame.f_locals))[root])
    except (SyntaxError, KeyError, AttributeError):
        return None


def _only_checks_or_launches(callee: Any, error: BaseException) -> bool:
    """Whether `callee` is one of torch's assertions or a compiled extension, and raised as a check does."""
    module, name = getattr(callee, "__module__", None) or "", getattr(callee, "__name__", "")
    if module == "torch" and name.startswith(("_check", "_assert")):
        return True
    if type(error) not in _OF_TORCH_CHECK:
        return False
    if module.startswith("torch.") and hasattr(getattr(callee, "overloadpacket", callee), "overloads"):
        return module.rpartition(".")[2] not in ("aten", "prims")  # the operator's namespace
    is_compiled = isinstance(inspect.unwrap(callee), BuiltinFunctionType)
    return is_compiled and bool(module) and module.partition(".")[0] not in _FRAMEWORKS
