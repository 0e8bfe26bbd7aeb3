"""Watch a card's clock, throttling and other users through NVML. Only ever reads."""

import contextlib
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opbench.timing.sampling import Samples
from opbench.timing.statistics import FEWEST_FOR_RANKS

# Bits of nvmlClocksEventReasons. A card at full load lives at its power cap, so that one alone drops nothing.
_POWER_CAP = 0x4
_SLOWDOWNS = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_LOWEST_CLOCK_SHARE = 0.75
# Older drivers have only the second, and CUDA 14 is to remove it.
_REASON_QUERIES = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")


class SharedGpuWarning(UserWarning):
    """Another process was using the card during a timing."""


@dataclass(frozen=True)
class Reading:
    sm_clock_mhz: int
    reasons: int


@dataclass
class Conditions:
    """What the card did during one sampling."""

    sm_clock_mhz: float | None = None
    dropped_rounds: int = 0
    notes: dict[str, str] = field(default_factory=dict)


class Monitor:
    """Call `read` after each round, then `screen` the samples. `own`: our processes that use the card."""

    def __init__(self, nvml: Any, uuid: str, own: set[int]) -> None:
        self.nvml, self.own = nvml, own
        self.readings: list[Reading | None] = []
        # By UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        self.handle = nvml and self._ask(nvml.nvmlDeviceGetHandleByUUID, uuid)
        self.others = self._other_processes()

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.suppress(self.nvml.NVMLError):  # many queries are unsupported under MIG or a VM
            return function(*args)
        return None

    def read(self) -> None:
        if self.handle is None:
            return
        clock = self._ask(self.nvml.nvmlDeviceGetClockInfo, self.handle, self.nvml.NVML_CLOCK_SM)
        self.readings.append(Reading(clock, self._reasons()) if clock else None)

    def _reasons(self) -> int:
        queries = (getattr(self.nvml, name) for name in _REASON_QUERIES if hasattr(self.nvml, name))
        answers = (self._ask(query, self.handle) for query in queries)
        return next((answer for answer in answers if answer is not None), 0)

    def _other_processes(self) -> int:
        if self.handle is None:
            return 0
        running = self._ask(self.nvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []
        ids = [process.pid for process in running]
        if self.own.isdisjoint(ids):  # in a container NVML gives the host's ids, among which are ours
            return max(0, len(ids) - len(self.own))
        return len(set(ids) - self.own - {os.getppid()})  # a parent only waits

    def screen(self, samples: Samples[Any]) -> Conditions:
        """Drop throttled rounds from `samples`, whole so that pairs stay pairs, unless too few would stay."""
        conditions = Conditions()
        if others := max(self.others, self._other_processes()):
            conditions.notes["shared_gpu"] = f"{others} other process(es) had the GPU open"
        readings = [reading for reading in self.readings if reading]
        if not readings:
            conditions.notes["unmonitored"] = "NVML gave no clock readings, so throttling would go unseen"
            return conditions
        floor = _LOWEST_CLOCK_SHARE * max(reading.sm_clock_mhz for reading in readings)
        causes = [_throttling(reading, floor) for reading in self.readings]
        kept = [index for index, cause in enumerate(causes) if not cause]
        if len(kept) < len(causes):
            enough = len(kept) >= max(FEWEST_FOR_RANKS, len(causes) / 2)
            conditions.notes["throttled"] = (
                f"{len(causes) - len(kept)} of {len(causes)} rounds were throttled "
                f"({', '.join(sorted(set().union(*causes)))}) and {'dropped' if enough else 'kept'}"
            )
            if enough:
                conditions.dropped_rounds = len(causes) - len(kept)
                samples.seconds = {name: [s[index] for index in kept] for name, s in samples.seconds.items()}
                readings = [reading for index in kept if (reading := self.readings[index])] or readings
        if any(reading.reasons & _POWER_CAP for reading in readings):
            conditions.notes["power_capped"] = "the card lowered its clock to stay within its power limit"
        conditions.sm_clock_mhz = float(statistics.median(reading.sm_clock_mhz for reading in readings))
        return conditions


def _throttling(reading: Reading | None, floor: float) -> set[str]:
    if reading is None:
        return set()
    causes = {cause for bit, cause in _SLOWDOWNS.items() if reading.reasons & bit}
    return causes or ({"low clock"} if reading.sm_clock_mhz < floor else set())
