import gc
import resource
import subprocess
import sys

import pytest
import torch

import opbench
from opbench.errors import UsageError
from opbench.machine import allocator
from opbench.timing import clocks, noise_control


@pytest.fixture
def spend(monkeypatch):
    """Functions that take an exact time on a clock which only they move."""
    now = [0]
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: now[0])
    return lambda microseconds: lambda: now.__setitem__(0, now[0] + 1000 * microseconds)


@pytest.mark.parametrize(("cost", "verdict"), [(100, "same"), (101, "same"), (110, "slower"), (50, "faster")])
def test_the_ratio_is_g_over_f(spend, cost, verdict):
    result = opbench.compare(spend(100), spend(cost), budget=0.02, threads=1)
    assert (result.ratio, *result.interval) == pytest.approx([cost / 100] * 3)
    assert result.median_us == pytest.approx((100, cost))
    assert result.verdict == verdict and verdict in repr(result)
    assert len(result.samples_us[0]) == len(result.samples_us[1]) >= 3


def test_samples_run_on_the_given_threads_without_collection_and_all_is_put_back():
    threads, seen = torch.get_num_threads(), []

    def look():
        seen.append((gc.isenabled(), torch.get_num_threads()))

    assert opbench.compare(look, look, budget=0.01, threads=threads + 1).threads == threads + 1
    assert set(seen) == {(False, threads + 1)}
    assert (gc.isenabled(), torch.get_num_threads()) == (True, threads)


def test_an_error_propagates_and_all_is_put_back():
    threads, left = torch.get_num_threads(), [0] * 3
    with pytest.raises(IndexError):
        opbench.compare(int, left.pop, threads=threads + 1)
    assert (gc.isenabled(), torch.get_num_threads()) == (True, threads)


def test_a_cold_cache_is_flushed_before_every_call(monkeypatch):
    log = []
    monkeypatch.setattr("opbench.timing.devices.cpu_flusher", lambda: lambda: log.append("flush"))
    opbench.compare(lambda: log.append("call"), lambda: log.append("call"), budget=0.005, cache="cold")
    assert log[2:] == ["flush", "call"] * (len(log) // 2 - 1)


def test_the_flush_reads_more_than_the_caches_hold():
    assert 4 * clocks.cpu_flusher()() > clocks.cpu_cache_bytes() >= 1 << 18


@pytest.mark.skipif(allocator._glibc() is None, reason="needs glibc")
def test_a_steady_allocator_stops_faulting_on_large_outputs():
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(10 << 20)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with noise_control.fixed_threads(1), allocator.steady_allocator():
        assert min(faults() for _ in range(12)) < 10


@pytest.mark.parametrize(("threads", "verdict"), [(1, "slower"), (2, "inconclusive")])
def test_waiting_for_a_core_is_flagged(spend, monkeypatch, threads, verdict):
    monkeypatch.setattr(noise_control.CoreWaits, "are_long", lambda self: True)
    result = opbench.compare(spend(100), spend(200), budget=0.005, threads=threads)
    assert "busy_cpu" in result.notes and result.verdict == verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g": torch.ones(1)}, "g must be a function"),
        ({"budget": 0}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"budget": "1"}, "budget"),
        ({"margin": 2}, "0.02 for 2%"),
        ({"threads": 0}, "threads"),
        ({"clock": "wal"}, "did you mean 'wall'"),
        ({"cache": "hot"}, "unknown cache"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        opbench.compare(**{"f": int, "g": int} | options)


def test_timing_needs_no_optional_package():
    script = """
import sys
sys.modules.update(dict.fromkeys("matplotlib scipy tqdm pydantic papermill IPython pynvml rich".split()))
import torch, opbench
inputs = lambda dtype, device: torch.randn(8, dtype=dtype, device=device)
timings = opbench.bench(torch.sin, torch.sin, inputs=inputs, dtypes="fp32", clocks="wall", budget=0.01)
print(opbench.compare(int, int, budget=0.01).clock, *timings.frame.status)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["wall", "ok", "ok"], done.stderr
