"""This machine's measured ceilings: bandwidth for each working-set size, and matmul throughput."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import torch

from opbench.dispatch.devices import virtual_device
from opbench.machine import host
from opbench.process.workers import set_phase
from opbench.timing import noise_control
from opbench.timing.clocks import Thunk
from opbench.timing.devices import CpuDevice
from opbench.timing.phases import HARNESS_PHASE
from opbench.validation.state import tf32

# Probes are library kernels, and a tuned one may beat them by a little. Only more than this is suspect.
HEADROOM = 1.5

_SMALLEST = {"cpu": 256 << 10, "cuda": 4 << 20}  # below these a probe measures its own launch
_LARGEST = 1 << 30
_SIZE_STEP = 4
_FEWEST_TRIES, _MOST_TRIES, _PROBE_SECONDS = 2, 30, 0.004
_MATMUL_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_MATMUL_SECONDS = 0.002


@dataclass
class Ceilings:
    """Best rates seen so far. Noise can only lower a reading, so measuring again keeps the higher."""

    bytes_a_second: dict[int, float] = field(default_factory=dict)  # by working-set size
    flops_a_second: dict[str, float] = field(default_factory=dict)  # by dtype
    measured_again: set[int] = field(default_factory=set)  # sizes

    def cover(self, device: CpuDevice, dtype: str | None) -> None:
        """Measure what is still missing. `dtype`: None when FLOPs do not matter."""
        if not self.bytes_a_second:
            for size in reversed(_sizes(device)):  # the smaller buffers then reuse the pages of the largest
                _despite_load(device, functools.partial(self._probe_bandwidth, device, size))
        if dtype is not None and dtype not in self.flops_a_second:
            _despite_load(device, functools.partial(self._probe_compute, device, dtype))

    def bandwidth(self, working_set: float) -> float:
        """Interpolated between the measured sizes."""
        sizes = sorted(self.bytes_a_second)
        rates = np.log([self._at_least(size) for size in sizes])
        return math.exp(np.interp(math.log(min(max(working_set, 1), sizes[-1])), np.log(sizes), rates))

    def beaten(self, seconds: float, moved: float, flops: float | None, dtype: str) -> str | None:
        """Why no kernel that did all this work could have been so fast; None when one could."""
        limit = self._at_least(self._size_below(moved))
        if moved / seconds > HEADROOM * limit:
            return f"{moved / seconds / 1e9:,.0f} GB/s, where the best measured is {limit / 1e9:,.0f}"
        limit = self.flops_a_second.get(dtype, math.inf)
        if flops and flops / seconds > HEADROOM * limit:
            return f"{flops / seconds / 1e12:.3g} TFLOP/s, where the best measured is {limit / 1e12:.3g}"
        return None

    def recheck(
        self, device: CpuDevice, seconds: float, moved: float, flops: float | None, dtype: str
    ) -> None:
        """Measure again where a result beats a ceiling: always if it would be suspect, else once."""
        size = self._size_below(moved)
        above = moved / seconds > self.bandwidth(moved) and size not in self.measured_again
        if not (above or self.beaten(seconds, moved, flops, dtype)):
            return
        self.measured_again.add(size)
        neighbours = [size, *sorted(other for other in self.bytes_a_second if other > size)[:1]]
        for neighbour in neighbours:
            _despite_load(device, functools.partial(self._probe_bandwidth, device, neighbour, patience=3))
        if flops and flops / seconds > self.flops_a_second.get(dtype, math.inf):
            _despite_load(device, functools.partial(self._probe_compute, device, dtype))

    def _size_below(self, working_set: float) -> int:
        return max((s for s in self.bytes_a_second if s <= working_set), default=min(self.bytes_a_second))

    def _at_least(self, size: int) -> float:
        """The best rate at this size or a larger one: a smaller working set is never slower."""
        return max(rate for other, rate in self.bytes_a_second.items() if other >= size)

    def _probe_bandwidth(self, device: CpuDevice, size: int, patience: int = 1) -> None:
        # Cards move zeros faster than real data. A CPU does not, and its generator is slow.
        buffer = torch.ones(size // 4, dtype=torch.float32, device=device.name)
        if device.name != "cpu":
            buffer.uniform_(generator=torch.Generator(device.name))
        source, target = buffer.chunk(2)
        probes: list[Thunk] = [
            buffer.sum,
            lambda: target.copy_(source),
            lambda: torch.neg(source, out=target),
        ]
        rate = size / min(_best_seconds(device, probe, patience) for probe in probes)
        self.bytes_a_second[size] = max(rate, self.bytes_a_second.get(size, 0))

    def _probe_compute(self, device: CpuDevice, dtype: str) -> None:
        # A kernel may compute a narrow type in float32, which many CPUs do much faster.
        for name in {dtype, "float32"} if dtype in ("float16", "bfloat16", "float32", "float64") else ():
            with tf32(device.name, allowed=True):  # a card's fastest way with float32, and cuDNN's default
                rate = _matmul_rate(device, getattr(torch, name))
            self.flops_a_second[dtype] = max(rate, self.flops_a_second.get(dtype, 0))


def _despite_load(device: CpuDevice, probe: Thunk) -> None:
    """Run `probe`, and on a busy CPU again on one thread, which does not stall at barriers."""
    waits = noise_control.CoreWaits()
    probe()
    if device.name == "cpu" and torch.get_num_threads() > 1 and waits.are_long():
        with noise_control.fixed_threads(1):
            probe()


def _sizes(device: CpuDevice) -> list[int]:
    """The working sets to measure, from inside the fastest cache to well outside the last."""
    beyond = max(4 * device.cache_bytes, 0 if device.name == "cpu" or virtual_device() else _LARGEST)
    room = min(_LARGEST, host.free_memory(device.name) // 4)
    sizes = [_SMALLEST[device.name.partition(":")[0]]]
    while sizes[-1] < beyond and sizes[-1] * _SIZE_STEP <= room:
        sizes.append(sizes[-1] * _SIZE_STEP)
    return sizes


def _matmul_rate(device: CpuDevice, dtype: torch.dtype) -> float:
    best, generator = 0.0, torch.Generator(device.name)
    is_rehearsal = device.name != "cpu" and virtual_device()  # the CPU does its products
    for side in _MATMUL_SIDES[:1] if is_rehearsal else _MATMUL_SIDES:
        matrix = torch.rand(side, side, dtype=dtype, device=device.name, generator=generator)
        seconds = _best_seconds(device, functools.partial(torch.mm, matrix, matrix.T), patience=3)
        best = max(best, 2 * side**3 / seconds)
        if seconds > _MATMUL_SECONDS:
            break
    return best


def _best_seconds(device: CpuDevice, call: Thunk, patience: int) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_TRIES * patience or (
        len(times) < _MOST_TRIES * patience and sum(times) < _PROBE_SECONDS * patience
    ):
        set_phase(HARNESS_PHASE)
        times.append(device.warm_seconds(call))
    return min(times)
