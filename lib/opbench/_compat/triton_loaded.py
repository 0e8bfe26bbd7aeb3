"""Recognise Triton's objects without importing Triton. One that is not recognised is treated as any other."""

import sys
from typing import Any

from opbench._compat import private


def is_instance(value: Any, public_name: str) -> bool:
    """Whether `value` is a `triton.<public_name>`."""
    return isinstance(value, getattr(sys.modules.get("triton"), public_name, ()))


def is_kernel(value: Any) -> bool:
    """Whether it is a kernel, plain or under `autotune` or `heuristics`."""
    return type(value).__module__.startswith("triton.runtime")


def interpreter_launcher(*, load: bool) -> Any:
    """The class that launches interpreted kernels. False unless the interpreter is loaded, or with `load`."""
    is_wanted = load or "triton.runtime.interpreter" in sys.modules
    return is_wanted and private("triton.runtime.interpreter.GridExecutor", "")
