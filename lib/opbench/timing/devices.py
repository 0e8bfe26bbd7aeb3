"""A device as the engine uses it: its clocks, its memory, and the sampling loop under its monitor."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from opbench._compat import profiler
from opbench.errors import find_name
from opbench.machine import host
from opbench.machine.allocator import steady_allocator
from opbench.timing.clocks import (
    Stopwatch,
    Thunk,
    WallClock,
    Work,
    cpu_cache_bytes,
    cpu_flusher,
    time_calls,
    wall_seconds,
)
from opbench.timing.gpu import Gpu
from opbench.timing.gpu_clocks import held_sample, open_gpu_clock
from opbench.timing.noise_control import fixed_threads
from opbench.timing.nvml import Conditions, Monitor
from opbench.timing.options import CACHES
from opbench.timing.sampling import Name, Samples, Source, StoppingRule, sample

_BOOST_SECONDS = 0.5  # a card starts on boost clocks that it cannot keep
_PROBE_CALLS = 10


class CpuDevice:
    """`GpuDevice` replaces what differs."""

    uuid: str | None = None  # by which NVML knows a card

    def __init__(self, name: str, cache: str) -> None:
        self.name, self.cache = name, find_name("cache", cache, CACHES)

    @property
    def cache_bytes(self) -> int:
        return cpu_cache_bytes()

    @functools.cached_property
    def _flush(self) -> Thunk | None:
        return cpu_flusher() if self.cache == "cold" else None

    def open_clock(self, name: str, work: Work) -> Stopwatch:
        return WallClock(work, flush=self._flush)

    def warm_seconds(self, call: Thunk) -> float:
        """One quick sample with warm caches, for the ceilings."""
        return time_calls([call])

    def start_timers(self) -> Callable[[], list[float]]:
        """A function that gives the seconds since now, by each timer that the clocks use."""
        start = wall_seconds()
        return lambda: [wall_seconds() - start]

    def synchronize(self) -> None:
        """Wait for the device. Raises if it is beyond use."""

    def peak_bytes(self, call: Thunk) -> int | None:
        """The most that torch's allocator holds during the call, beyond what it held before."""
        return profiler.peak_cpu_bytes(call)


class GpuDevice(CpuDevice):
    def __init__(self, name: str, cache: str, gpu: Gpu) -> None:
        super().__init__(name, cache)
        self.gpu, self.uuid = gpu, gpu.uuid

    @property
    def cache_bytes(self) -> int:
        return self.gpu.l2_bytes

    def open_clock(self, name: str, work: Work) -> Stopwatch:
        return open_gpu_clock(name, self.gpu, work, self.cache)

    def warm_seconds(self, call: Thunk) -> float:
        return held_sample(self.gpu, [call] * _PROBE_CALLS, 1e-3, flush=False)[0] / _PROBE_CALLS

    def start_timers(self) -> Callable[[], list[float]]:
        wall, start = super().start_timers(), self.gpu.record()

        def read() -> list[float]:
            end = self.gpu.record()
            self.gpu.synchronize()
            return [*wall(), self.gpu.seconds_between(start, end)]

        return read

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def peak_bytes(self, call: Thunk) -> int | None:
        return self.gpu.peak_bytes(call)


@contextlib.contextmanager
def open_device(name: str, cache: str, threads: int | None) -> Iterator[CpuDevice]:
    """Make the device current, with this thread count and an allocator that keeps freed memory."""
    with fixed_threads(threads), steady_allocator():
        if name == "cpu":
            yield CpuDevice(name, cache)
            return
        with torch.cuda.device(name):
            yield GpuDevice(name, cache, Gpu())


def sample_on(
    gpu_uuid: str | None,
    sources: Mapping[Name, Source],
    budget: float,
    baseline: Name | None,
    *,
    seed: int | None,
    own_processes: Collection[int] = (),
    drops: type[Exception] | None = None,
) -> tuple[Samples[Name], Conditions]:
    """Run the sampling loop. On a card, outlast its boost clocks, and drop throttled rounds."""
    if gpu_uuid is None:
        return sample(sources, StoppingRule(budget, baseline=baseline), seed=seed, drops=drops), Conditions()
    own = {*own_processes, os.getpid()} if torch.cuda.is_initialized() else set(own_processes)
    monitor = Monitor(host.nvml(), gpu_uuid, own)
    rule = StoppingRule(budget, at_least=_BOOST_SECONDS, baseline=baseline)
    samples = sample(sources, rule, seed=seed, after_round=monitor.read, drops=drops)
    return samples, monitor.screen(samples)
