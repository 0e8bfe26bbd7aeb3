"""Hold the process still while it is timed: its threads and its allocator."""

import contextlib
import ctypes
import functools
import platform
import time
from collections.abc import Iterator
from pathlib import Path

import torch

_BUSY_SHARE = 0.15

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NEVER_RETURN_MEMORY = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot report its settings. These are where its own tuning ends up in a process with large tensors.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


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


class Contention:
    """Whether this process has had to wait for cores since this object was made."""

    def __init__(self) -> None:
        self.start, self.waited = time.perf_counter(), seconds_kept_waiting()

    def is_high(self) -> bool:
        return seconds_kept_waiting() - self.waited > _BUSY_SHARE * (time.perf_counter() - self.start)


def seconds_kept_waiting() -> float:
    """How long this process's threads have been ready to run but had no core. 0 where Linux does not say."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, ValueError, IndexError):  # the thread may have ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9
