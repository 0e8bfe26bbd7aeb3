"""The GPU clocks' logic, on a simulated card with streams, launch gaps and an L2 cache."""

import contextlib
import gc
import os
import types
from collections import defaultdict

import pytest
import torch

import opbench
from opbench.timing import clocks, devices, engine, nvml, run, sides
from opbench.timing.clocks import Repeat
from opbench.timing.gpu import Gpu
from opbench.timing.gpu_clocks import CannotCapture, DeviceClock, GraphClock, open_gpu_clock
from opbench.timing.options import GPU_CLOCKS
from opbench.timing.sampling import Samples
from opbench.timing.work import Inputs

US = 1e-6
LAUNCH = 8 * US


class Card:
    """Stands in for `Gpu`. Launching costs the host time; a kernel whose data is in L2 takes half as long."""

    l2_bytes = 1 << 20
    uuid = "GPU-0"
    can_fence = True
    graph_launch = LAUNCH

    def __init__(self):
        self.host = self.gate = 0.0
        self.free_at, self.l2, self.recording = defaultdict(float), set(), None

    def launch(self, seconds, data=None, stream=0, effect=None):
        if self.recording is not None and stream == 0:
            self.recording.append((seconds, data, effect))
            return
        self.host += LAUNCH
        self._run(seconds, data, effect, stream)

    def _run(self, seconds, data, effect, stream=0):
        if data is not None:
            seconds *= 0.5 if data in self.l2 else 1
            self.l2.add(data)
        self.free_at[stream] = max(self.host, self.gate, self.free_at[stream]) + seconds
        if effect:
            effect()

    def synchronize(self):
        if self.recording is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.host = max([self.host, *self.free_at.values()])

    def flush_l2(self):
        self.launch(30 * US)
        self.l2.clear()

    def hold(self, seconds):
        self.launch(seconds)

    def record(self):
        self.host += US
        self.free_at[0] = max(self.host, self.free_at[0])
        return self.free_at[0]

    def has_passed(self, event):
        return event <= self.host

    def seconds_between(self, start, end):
        assert self.has_passed(end)
        return end - start

    def all_streams_wait(self, event):
        self.gate = event

    def wait_for_all_streams(self):
        self.free_at[0] = max(self.free_at.values()) + 5 * US

    def peak_bytes(self, call):
        call()
        return 0

    def capture(self, warm_up, calls):
        warm_up()
        self.recording = nodes = []
        try:
            results = [call() for call in calls]
        finally:
            self.recording = None

        def replay():
            self.host += self.graph_launch
            for node in nodes:
                self._run(*node)

        return replay, results[0]


class Kernel:
    """Work that reads one copy of its inputs."""

    input_bytes = 100_000

    def __init__(self, card, seconds):
        self.card, self.seconds = card, seconds

    def calls(self, count, *, rotate=False):
        return [lambda i=i: self.card.launch(self.seconds, data=i if rotate else 0) for i in range(count)]


@pytest.fixture
def card():
    return Card()


def test_the_stand_in_has_all_of_the_real_interface():
    assert {name for name in vars(Gpu) if not name.startswith("_")} <= set(dir(Card))


@pytest.mark.parametrize("launches", [1, 10, 500])
def test_device_time_leaves_out_the_gaps_between_launches(card, launches):
    clock = DeviceClock(card, Repeat(lambda: [card.launch(2 * US) for _ in range(launches)]))
    assert clock.measure(1) == pytest.approx(launches * 2 * US)
    assert not clock.notes


def test_device_time_finds_l2_cold_every_time(card):
    clock = DeviceClock(card, Kernel(card, 40 * US))
    assert [clock.measure(1) for _ in range(3)] == pytest.approx([40 * US] * 3)


def test_a_sample_that_the_host_was_late_for_is_taken_again(card):
    delays = []

    def call():
        card.host += delays.pop() if delays else 0
        card.launch(10 * US)

    clock = DeviceClock(card, Repeat(call))
    delays.append(0.01)
    assert clock.measure(1) == pytest.approx(10 * US)


def test_work_that_waits_for_the_device_is_timed_and_flagged(card):
    work = Repeat(lambda: (card.launch(50 * US), card.synchronize(), card.launch(50 * US)))
    clock = DeviceClock(card, work)
    assert clock.measure(1) == pytest.approx(100 * US + LAUNCH)
    assert list(clock.notes) == ["launch_gaps"]
    with pytest.raises(CannotCapture, match="waits for the device"):
        GraphClock(card, work)


@pytest.mark.parametrize("joins", [False, True])
def test_work_on_a_side_stream_counts(card, joins):
    def call():
        card.launch(100 * US, stream=1)  # it does not wait for the caller's stream, so it runs under the hold
        if joins:
            card.free_at[0] = max(card.free_at.values())

    clock = DeviceClock(card, Repeat(call))
    assert 100 * US <= clock.measure(1) <= 110 * US
    assert list(clock.notes) == ["side_stream"]
    with pytest.raises(CannotCapture, match="stream"):
        GraphClock(card, Repeat(call))


def test_a_spell_of_slow_fences_is_not_taken_for_a_side_stream(card):
    spell = [50 * US, 0] * 5  # the fence around the work, then the one around nothing

    def wait_for_all_streams():
        Card.wait_for_all_streams(card)
        card.free_at[0] += spell.pop(0) if spell else 0

    card.wait_for_all_streams = wait_for_all_streams
    assert not DeviceClock(card, Kernel(card, 10 * US)).notes


def test_a_driver_that_cannot_fence_is_admitted(card):
    card.can_fence = False
    assert list(DeviceClock(card, Kernel(card, US)).notes) == ["side_streams_unchecked"]


def test_a_graph_rotates_its_inputs_so_that_no_call_finds_them_in_l2(card):
    clock = GraphClock(card, Kernel(card, 4 * US))
    assert clock.calls_in_one * Kernel.input_bytes >= 3 * card.l2_bytes
    assert [clock.measure(1) for _ in range(2)] == pytest.approx([4 * US] * 2)


def test_a_graph_of_calls_with_large_outputs_holds_few_of_them(card):
    work = Repeat(lambda: (card.launch(US), torch.empty(card.l2_bytes, dtype=torch.uint8))[1], input_bytes=8)
    assert GraphClock(card, work).calls_in_one == 3


def test_a_graph_that_is_slow_to_launch_is_timed_without_its_launch(card):
    card.graph_launch = 1000 * US
    assert GraphClock(card, Kernel(card, 4 * US)).measure(1) == pytest.approx(4 * US)


def test_no_garbage_is_collected_during_a_capture(card):
    collecting = set()

    def call():
        if card.recording is not None:
            collecting.add(gc.isenabled())

    GraphClock(card, Repeat(call))
    assert collecting == {False}


def test_wall_time_counts_launches_and_waits_for_every_stream(card, monkeypatch):
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: card.host * 1e9)
    card.launch(1.0)  # someone else's, before the clock starts
    assert open_gpu_clock("wall", card, Kernel(card, US), "warm").measure(100) == pytest.approx(
        LAUNCH, rel=0.01
    )
    aside = Repeat(lambda: card.launch(500 * US, stream=1))
    assert open_gpu_clock("wall", card, aside, "warm").measure(4) == pytest.approx(500 * US, rel=0.01)
    assert open_gpu_clock("wall", card, Kernel(card, 500 * US), "cold").measure(1) > 500 * US


class Nvml:
    """Has queries only, so an attempt to change the card's settings would fail."""

    NVML_CLOCK_SM = 1

    class NVMLError(Exception):
        pass

    def __init__(self, readings=(), pids=()):
        self.readings, self.pids = iter(readings), pids

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return uuid

    def nvmlDeviceGetClockInfo(self, handle, kind):
        self.reading = next(self.readings, (1980, 0))
        if self.reading is None:
            raise self.NVMLError
        return self.reading[0]

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, handle):
        if self.reading is None:
            raise self.NVMLError
        return self.reading[1]

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [types.SimpleNamespace(pid=pid) for pid in self.pids]


def screened(readings, pids=()):
    monitor = nvml.Monitor(Nvml(readings, pids), "GPU-0", {os.getpid()})
    for _ in readings:
        monitor.read()
    samples = Samples({name: list(range(len(readings))) for name in "fg"})
    return samples, monitor.screen(samples)


def test_the_stand_in_and_the_bits_are_nvidias():
    pynvml = pytest.importorskip("pynvml")
    assert all(hasattr(pynvml, name) for name in vars(Nvml) if not name.startswith("_"))
    assert pynvml.nvmlClocksThrottleReasonSwPowerCap == nvml._POWER_CAP
    names = ("HwSlowdown", "SwThermalSlowdown", "HwThermalSlowdown", "HwPowerBrakeSlowdown")
    assert {getattr(pynvml, f"nvmlClocksThrottleReason{name}") for name in names} == set(nvml._SLOWDOWNS)


def test_throttled_rounds_are_dropped_from_every_backend():
    samples, conditions = screened([(1980, 0)] * 8 + [(1900, 0x20), (900, 0), (1980, 0x1)])
    assert samples.seconds["f"] == samples.seconds["g"] == [*range(8), 10]
    assert (conditions.dropped_rounds, conditions.sm_clock_mhz) == (2, 1980)
    assert "heat, low clock" in conditions.notes["throttled"]


def test_throttling_is_read_under_either_of_nvidias_names(monkeypatch):
    query = Nvml.nvmlDeviceGetCurrentClocksThrottleReasons
    monkeypatch.delattr(Nvml, query.__name__)
    monkeypatch.setattr(Nvml, "nvmlDeviceGetCurrentClocksEventReasons", query, raising=False)
    assert "heat" in screened([(1980, 0x20)] * 8)[1].notes["throttled"]


def test_a_card_that_throttles_throughout_is_flagged_and_still_gives_a_result():
    samples, conditions = screened([(1200, 0x8)] * 10)
    assert (samples.rounds, conditions.dropped_rounds) == (10, 0)
    assert "kept" in conditions.notes["throttled"]


def test_the_power_cap_is_flagged_and_drops_nothing():
    samples, conditions = screened([(1980, 0), *[(1700, 0x4)] * 9])
    assert (samples.rounds, list(conditions.notes)) == (10, ["power_capped"])


def test_without_readings_the_row_says_so():
    assert list(screened([None] * 10)[1].notes) == ["unmonitored"]
    assert list(nvml.Monitor(None, "GPU-0", set()).screen(Samples()).notes) == ["unmonitored"]


@pytest.mark.parametrize(
    ("others", "listed_here", "shared"),
    [([], True, False), ([-5], True, True), ([-5], False, False), ([-5, -6], False, True)],
)
def test_other_processes_are_noticed(others, listed_here, shared):
    pids = [*others, os.getpid(), os.getppid()] if listed_here else others
    assert ("shared_gpu" in screened([(1980, 0)], pids)[1].notes) == shared


@pytest.mark.parametrize(("pids", "others"), [([7, 8], 0), ([-7, -8], 0), ([7, 8, 9], 1), ([-7, -8, -9], 1)])
def test_the_two_workers_of_a_comparison_are_not_other_processes(pids, others):
    assert nvml.Monitor(Nvml(pids=pids), "GPU-0", {7, 8}).others == others


@pytest.fixture
def bench_on(card, monkeypatch):
    """`bench` with all three clocks, CPU tensors, and the simulated card in place of the real one."""

    @contextlib.contextmanager
    def open_device(device, cache, threads):
        yield devices.GpuDevice(device, cache, card)

    def bench(proxy, pids=()):
        monkeypatch.setattr(devices.host, "nvml", lambda: Nvml(pids=pids))
        monkeypatch.setattr("opbench.machine.cards.unusable_gpu", lambda: "")
        timings = opbench.bench(proxy, dtypes="float32", device="cpu", budget=0.005, isolate=False)
        return timings.frame.set_index(["backend", "clock"])

    monkeypatch.setattr(engine, "open_device", open_device)
    monkeypatch.setattr(run, "_ceilings", {})
    monkeypatch.setattr(devices.GpuDevice, "warm_seconds", lambda self, call: 1e-6)
    monkeypatch.setattr("opbench.timing.options.CPU_CLOCKS", GPU_CLOCKS)
    return bench


def doubling(card, seconds):
    def kernel(x):
        out = torch.empty_like(x)
        card.launch(seconds, effect=lambda: out.copy_(2 * x))
        return out

    return kernel


def doubling_op(card):
    return opbench.op(inputs=lambda dtype, device: torch.randn(64, dtype=dtype))(doubling(card, 40 * US))


def test_rows_name_their_clock_and_a_shared_card_warns(card, bench_on):
    proxy = doubling_op(card)
    proxy.register("mine")(doubling(card, 10 * US))
    with pytest.warns(opbench.timing.SharedGpuWarning):
        rows = bench_on(proxy, pids=[-5, -6])
    assert set(rows["status"]) == {"ok"}
    assert rows.loc["mine", "cache"].to_dict() == {"device": "cold", "graph": "cold", "wall": "warm"}
    assert rows.loc["mine", "speedup"][["device", "graph"]].tolist() == pytest.approx([4, 4])
    assert set(rows["sm_clock_mhz"]) == {1980}


def test_a_checked_call_starts_on_an_idle_device(card, bench_on, monkeypatch):
    refill, busy = Inputs._fill, []
    monkeypatch.setattr(Inputs, "_fill", lambda *args: (card.launch(1000.0), refill(*args))[1])
    proxy = doubling_op(card)

    @proxy.register("mine")
    def _(x):
        busy.append(card.free_at[0] > card.host + 100)
        return doubling(card, US)(x)

    assert set(bench_on(proxy)["status"]) == {"ok"}
    assert not any(busy)


def test_a_graph_that_leaves_the_work_out_is_wrong(card, bench_on):
    proxy = doubling_op(card)
    proxy.register("on_the_host")(lambda x: (card.launch(US), 2 * x)[1])
    assert bench_on(proxy).loc["on_the_host", "status"].to_dict() == {
        "device": "ok",
        "graph": "wrong",
        "wall": "ok",
    }


def test_a_failed_capture_costs_one_row(card, bench_on):
    proxy = doubling_op(card)

    @proxy.register("uncapturable")
    def _(x):
        if card.recording is not None:
            raise RuntimeError("not while capturing")
        return doubling(card, US)(x)

    rows = bench_on(proxy)
    assert rows[rows["status"] != "ok"]["reason"].to_dict() == {
        ("uncapturable", "graph"): "cannot be captured in a CUDA graph: RuntimeError: not while capturing"
    }


def test_a_graph_that_does_not_fit_in_memory_costs_one_row(card, bench_on):
    proxy = doubling_op(card)

    @proxy.register("hungry")
    def _(x):
        if card.recording is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return doubling(card, US)(x)

    rows = bench_on(proxy).loc["hungry"]
    assert rows["status"].to_dict() == {"device": "ok", "graph": "skipped", "wall": "ok"}
    assert rows["reason"]["graph"].startswith("is too large for memory as a CUDA graph")


def test_a_backend_that_poisons_the_context_gets_the_blame_and_the_rest_a_new_one(
    card, bench_on, monkeypatch
):
    proxy, poisoned, start_worker = doubling_op(card), [], sides.PersistentWorker
    proxy.register("poison")(lambda x: poisoned.append(True))
    proxy.register("sound")(doubling(card, US))

    def synchronize():
        if poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        Card.synchronize(card)

    card.synchronize = synchronize
    monkeypatch.setattr(
        sides, "PersistentWorker", lambda *a, **k: (poisoned.clear(), start_worker(*a, **k))[1]
    )
    rows = bench_on(proxy)
    assert set(rows.loc["poison", "status"]) == {"crashed"}
    assert "illegal memory access" in rows.loc["poison", "reason"].iloc[0]
    assert set(rows.drop("poison", level=0)["status"]) == {"ok"}
