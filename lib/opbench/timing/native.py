"""Refuse a kernel that would be emulated or interpreted: its time says nothing about the kernel."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from opbench.dispatch import Declined
from opbench.dispatch.devices import virtual_operations
from opbench.jit import emulate
from opbench.timing.problem import NotTimed

_EMULATED = "a GPU kernel would be emulated on the CPU, and is never timed"


@contextlib.contextmanager
def native_only(device: str) -> Iterator[None]:
    with _no_emulation() if device == "cpu" else _no_interpreter():
        yield


@contextlib.contextmanager
def _no_emulation() -> Iterator[None]:
    operations = virtual_operations()
    # Only public names of `jit`: under `opbench pr` it may be that of an older revision.
    with emulate(max_programs=0):  # declines at the first launch, before any slow emulation
        try:
            yield
        except Declined as error:
            if "emulation budget" not in str(error):
                raise
            raise NotTimed("skipped", _EMULATED) from None
    if virtual_operations() > operations:
        raise NotTimed("skipped", _EMULATED)


@contextlib.contextmanager
def _no_interpreter() -> Iterator[None]:
    # `triton.jit` reads the variable once, and imports the interpreter only if it is set.
    if not os.environ.get("TRITON_INTERPRET") and "triton.runtime.interpreter" not in sys.modules:
        yield
        return
    try:
        from triton.runtime.interpreter import GridExecutor
    except ImportError:
        yield
        return

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotTimed(
            "skipped", "its Triton kernel would be interpreted (TRITON_INTERPRET), and is never timed"
        )

    launch, GridExecutor.__call__ = GridExecutor.__call__, refuse
    try:
        yield
    finally:
        GridExecutor.__call__ = launch
