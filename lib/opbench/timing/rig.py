"""A device as the timer uses it: its clocks, its memory, and one monitored run of the sampling loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch

from opbench.machine.allocator import steady_allocator
from opbench.timing import steady
from opbench.timing.clocks import Call, Repeat, Stopwatch, WallClock, Work, cpu_cache_bytes, cpu_flusher
from opbench.timing.gpu import Gpu
from opbench.timing.gpu_clocks import held_sample, open_gpu_clock
from opbench.timing.nvml import Conditions, Monitor
from opbench.timing.sampling import Samples, Source, StoppingRule, sample

CPU_CLOCKS = ("wall",)
GPU_CLOCKS = ("device", "graph", "wall")
CACHES = ("warm", "cold")

_BOOST_SECONDS = 0.5  # a card starts on boost clocks that it cannot keep
_PROBE_CALLS = 10

OnFailure = Callable[[str, BaseException], None]


class Rig:
    """The CPU. `GpuRig` replaces what differs."""

    def __init__(self, device: str, cache: str) -> None:
        self.device, self.cache = device, cache

    @property
    def cache_bytes(self) -> int:
        return cpu_cache_bytes()

    @functools.cached_property
    def _flush(self) -> Call | None:
        return cpu_flusher() if self.cache == "cold" else None

    def open_clock(self, name: str, work: Work) -> Stopwatch:
        return WallClock(work, flush=self._flush)

    def sample(
        self,
        sources: Mapping[str, Source],
        budget: float,
        baseline: str,
        seed: int | None,
        on_failure: OnFailure | None = None,
    ) -> tuple[Samples, Conditions]:
        rule = StoppingRule(budget, baseline=baseline)
        contention = steady.Contention()
        samples = sample(steady.settled(sources), rule, seed=seed, on_failure=on_failure)
        conditions = Conditions()
        if contention.is_high():
            conditions.notes["busy_cpu"] = "threads had to wait for a core, which hurts threaded code most"
        return samples, conditions

    def warm_seconds(self, call: Call) -> float:
        """One quick sample with warm caches, for the ceilings."""
        return WallClock(Repeat(call)).measure(1)

    def synchronize(self) -> None:
        """Raises if the device is beyond use."""

    def peak_bytes(self, call: Call) -> int | None:
        """The most that torch's allocator holds during the call, beyond what it held before."""
        if torch.autograd._profiler_enabled():  # the user's profiler; there can be only one
            return None
        profiler: Any = torch._C._profiler
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
        )
        # The public profiler would do, but it takes seconds to import the compiler, and it writes to stderr.
        torch.autograd._enable_profiler_legacy(config)
        try:
            call()
        finally:
            threads = torch.autograd._disable_profiler_legacy()
        events: list[Any] = [
            event for thread in threads for event in thread if event.kind() == "memory_alloc"
        ]
        events.sort(key=lambda event: event.start_us())
        return max(accumulate((event.cpu_memory_usage() for event in events), initial=0))


class GpuRig(Rig):
    def __init__(self, device: str, cache: str, gpu: Gpu) -> None:
        super().__init__(device, cache)
        self.gpu = gpu

    @property
    def cache_bytes(self) -> int:
        return self.gpu.l2_bytes

    def open_clock(self, name: str, work: Work) -> Stopwatch:
        return open_gpu_clock(name, self.gpu, work, self.cache)

    def sample(
        self,
        sources: Mapping[str, Source],
        budget: float,
        baseline: str,
        seed: int | None,
        on_failure: OnFailure | None = None,
    ) -> tuple[Samples, Conditions]:
        monitor = Monitor.of_current_device()
        rule = StoppingRule(budget, at_least=_BOOST_SECONDS, baseline=baseline)
        samples = sample(sources, rule, seed=seed, after_round=monitor.read, on_failure=on_failure)
        return samples, monitor.screen(samples)

    def warm_seconds(self, call: Call) -> float:
        return held_sample(self.gpu, [call] * _PROBE_CALLS, 1e-3, flush=False)[0] / _PROBE_CALLS

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def peak_bytes(self, call: Call) -> int | None:
        return self.gpu.peak_bytes(call)


@contextlib.contextmanager
def open_rig(device: str, cache: str, threads: int | None) -> Iterator[Rig]:
    with steady.fixed_threads(threads), steady_allocator():
        if device == "cpu":
            yield Rig(device, cache)
            return
        with torch.cuda.device(device):
            yield GpuRig(device, cache, Gpu())
