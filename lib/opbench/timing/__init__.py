"""Timings that stay true on a noisy machine: clocks, sampling, statistics and ceilings."""

from opbench.timing.comparison import Comparison, compare
from opbench.timing.nvml import SharedGpuWarning
from opbench.timing.options import TimingOptions
from opbench.timing.plan import TIMING_KEY, PlannedTiming, plan_timings
from opbench.timing.rows import TIMING_COLUMNS
from opbench.timing.run import run_timings
from opbench.timing.timings import Timings, bench

__all__ = [
    "TIMING_COLUMNS",
    "TIMING_KEY",
    "Comparison",
    "PlannedTiming",
    "SharedGpuWarning",
    "TimingOptions",
    "Timings",
    "bench",
    "compare",
    "plan_timings",
    "run_timings",
]
