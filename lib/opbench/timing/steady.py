"""Hold the process still while it is timed: its threads and its heap."""

import contextlib
import os
import resource
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from opbench.machine import host
from opbench.timing.sampling import Source

_BUSY_SHARE = 0.15
MOST_RETAKES = 8  # for a source; one that goes on growing has a leak, and pays for it
_GROWTH_BYTES = 1 << 20
_GROWTH_FAULTS = 8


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


def settled(sources: Mapping[str, Source]) -> dict[str, Source]:
    """These sources, each taking a sample again if the heap grew during it.

    glibc can need several calls with large tensors to find their places, more than a slow call's warm-up has.
    """
    growth = _Growth()
    return {name: _Settled(source, growth) for name, source in sources.items()}


class _Growth:
    def __init__(self) -> None:
        self.faults, self.resident = _page_faults(), host.resident_bytes(os.getpid())

    def since_last_asked(self) -> bool:
        faults, self.faults = self.faults, _page_faults()
        if self.faults - faults < _GROWTH_FAULTS:  # much cheaper to read than the size
            return False
        resident, self.resident = self.resident, host.resident_bytes(os.getpid())
        return self.resident - resident > _GROWTH_BYTES


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class _Settled:
    def __init__(self, source: Source, growth: _Growth) -> None:
        self.source, self.growth, self.retakes = source, growth, 0
        self.shortest_sample = source.shortest_sample

    def measure(self, calls: int) -> float:
        seconds = self.source.measure(calls)
        while self.growth.since_last_asked() and self.retakes < MOST_RETAKES:
            self.retakes += 1
            seconds = self.source.measure(calls)
        return seconds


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
