"""Refuse a kernel that would be emulated or interpreted: its time says nothing about the kernel."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NoReturn

from opbench._compat.triton_loaded import interpreter_launcher
from opbench.dispatch import Declined
from opbench.dispatch.devices import virtual_operations
from opbench.jit import emulate
from opbench.statuses import Cause, Status
from opbench.timing.reference import NotTimed

_EMULATED = "a GPU kernel would be emulated on the CPU, and is never timed"
_INTERPRETED = "its Triton kernel would be interpreted (TRITON_INTERPRET), and is never timed"


@contextlib.contextmanager
def native_only(device: str) -> Iterator[None]:
    with _no_emulation() if device == "cpu" else _no_interpreter():
        yield


@contextlib.contextmanager
def _no_emulation() -> Iterator[None]:
    operations = virtual_operations()
    with emulate(max_programs=0) as emulation:  # declines at the first launch, before any slow emulation
        try:
            yield
        except Declined:
            if not emulation.refused:
                raise
    if emulation.refused or virtual_operations() > operations:
        raise NotTimed(Status.SKIPPED, Cause.EMULATED, _EMULATED)


@contextlib.contextmanager
def _no_interpreter() -> Iterator[None]:
    # `triton.jit` reads the variable once, and imports the interpreter only if it is set.
    if not (executor := interpreter_launcher(load=bool(os.environ.get("TRITON_INTERPRET")))):
        yield
        return

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotTimed(Status.SKIPPED, Cause.EMULATED, _INTERPRETED)

    launch, executor.__call__ = executor.__call__, refuse
    try:
        yield
    finally:
        executor.__call__ = launch
