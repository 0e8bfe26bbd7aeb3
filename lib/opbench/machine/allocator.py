"""Control of glibc's allocator, which serves torch's CPU tensors."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_NEVER_RETURN_MEMORY = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot report its settings. These are where its own tuning ends up in a process with large tensors.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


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
