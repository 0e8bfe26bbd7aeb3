"""Every CUDA call that the clocks make. No decisions here: the clocks are tested against a stand-in."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.cuda import synchronize  # bound before any backend can replace it

from opbench._compat.validation import delay_stream
from opbench.timing.clocks import Thunk

_CYCLES_A_SECOND = 2e9  # roughly; a hold that turns out too short is noticed and lengthened


class Gpu:
    """The current CUDA device."""

    def __init__(self) -> None:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.l2_bytes: int = properties.L2_cache_size
        uuid = str(properties.uuid)
        self.uuid = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"

    def synchronize(self) -> None:
        """Wait for every stream."""
        synchronize()

    @functools.cached_property
    def _scrub(self) -> torch.Tensor:
        return torch.ones(max(2 * self.l2_bytes, 1 << 20) // 4, dtype=torch.float32, device="cuda")

    def flush_l2(self) -> None:
        """Read twice L2's size. Writing would leave dirty lines, for the timed work to write back."""
        self._scrub.sum()

    def hold(self, seconds: float) -> None:
        """Keep the stream busy. It ends by itself, so work that waits for the device cannot deadlock."""
        delay_stream(int(seconds * _CYCLES_A_SECOND))

    def record(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, event: Any) -> bool:
        return bool(event.query())

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3

    @functools.cached_property
    def can_fence(self) -> bool:
        """Whether an event can span all streams, which needs `cuda-bindings` and a driver for CUDA 12.5."""
        try:
            self.all_streams_wait(self.record())
            self.wait_for_all_streams()
        except (ImportError, AttributeError, RuntimeError):
            return False
        return True

    def all_streams_wait(self, event: Any) -> None:
        """Nothing that is enqueued from now on, on any stream, starts before `event`."""
        _on_context("cuCtxWaitEvent", event)

    def wait_for_all_streams(self) -> None:
        """The current stream waits for all that has been enqueued on any stream."""
        event = torch.cuda.Event()
        event.record()  # torch creates the driver's event at its first record
        _on_context("cuCtxRecordEvent", event)
        event.wait()

    def peak_bytes(self, call: Thunk) -> int:
        self.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        self.synchronize()
        return torch.cuda.max_memory_allocated() - before

    def capture(self, warm_up: Thunk, calls: Sequence[Thunk]) -> tuple[Thunk, Any]:
        """A function that replays `calls` as one graph, and the first call's result, which it rewrites."""
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        self.synchronize()
        with torch.cuda.stream(stream):
            warm_up()  # libraries set up a workspace for each new stream, which must not be captured
            with torch.cuda.graph(graph, stream=stream):
                # A freed result's memory would serve the next call, and could stay in L2.
                results = [call() for call in calls]
        return graph.replay, results[0]

    @functools.cached_property
    def _capture_stream(self) -> Any:
        return torch.cuda.Stream()


def _on_context(function: str, event: Any) -> None:
    from cuda.bindings import driver

    status, context = driver.cuCtxGetCurrent()
    if status == driver.CUresult.CUDA_SUCCESS:
        (status,) = getattr(driver, function)(context, driver.CUevent(event.cuda_event))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed: {status!r}")
