"""Hold the process still while it is timed: threads, the allocator and torch's global switches."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NEVER_RETURN_MEMORY = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot report its settings. These are where its own tuning ends up in a process with large tensors.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}

_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "thread count": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "float32 matmul precision": (
        lambda: torch.backends.cuda.matmul.fp32_precision,
        lambda value: setattr(torch.backends.cuda.matmul, "fp32_precision", value),
    ),
    "float32 CPU matmul precision": (
        lambda: torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        lambda value: setattr(torch.backends.mkldnn.matmul, "fp32_precision", value),  # type: ignore[attr-defined]
    ),
}


@contextlib.contextmanager
def fixed_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads not in (None, before):
        torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextlib.contextmanager
def steady_allocator() -> Iterator[None]:
    """Keep freed memory in the process. Otherwise a large output may page-fault on every call, or on none."""
    if (libc := _glibc()) is None:
        yield
        return
    for setting in _NEVER_RETURN_MEMORY.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Switches:
    """Torch's global switches as they are now. A backend that flips one would change its rivals' times."""

    def __init__(self) -> None:
        self.values = {name: read() for name, (read, _) in _SWITCHES.items()}

    def restore(self) -> list[str]:
        """The names of those that had been changed."""
        changed = [name for name, (read, _) in _SWITCHES.items() if read() != self.values[name]]
        for name in changed:
            _SWITCHES[name][1](self.values[name])
        return changed
