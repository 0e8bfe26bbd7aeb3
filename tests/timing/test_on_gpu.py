"""The clocks on CUDA tensors. On the virtual GPU they read its model of time, which tests their logic."""

import pytest
import torch

import opbench
from opbench.dispatch.devices import has_card
from opbench.timing import plan, run

pytestmark = pytest.mark.gpu
SIZE = 1 << 24 if has_card() else 1 << 16


@pytest.fixture(autouse=True)
def _times_from_the_virtual_gpu(monkeypatch):
    monkeypatch.setattr(plan, "NOT_TIMED", "")
    monkeypatch.setattr(run, "without_times", lambda row: row)


def inputs(dtype, device, size=SIZE):
    return (torch.randn(size, dtype=dtype, device=device),)


def sine(x):
    return torch.sin(x)


def on_a_side_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.sin(x)


def out_of_bounds(x):
    return x[torch.full((1,), 2 * len(x), device=x.device)] + x


def rows_of(candidate, isolate=False, **options):
    options["isolate"] = isolate  # a worker takes seconds to start
    timings = opbench.bench(
        sine, candidate, inputs=inputs, dtypes="float32", device="cuda", budget=0.2, **options
    )
    return timings.frame.set_index(["backend", "clock"]).sort_index()


def test_all_clocks_run_forward_and_backward():
    rows = rows_of(sine, directions=["forward", "forward+backward"])
    assert set(rows["status"]) == {"ok"}, rows["reason"].tolist()
    assert len(rows) == 12
    assert (
        not rows["suspect"].drop([] if has_card() else "wall", level="clock").any()
    )  # the model has no wall time
    assert not rows["flags"].str.contains("side_stream|launch_gaps").any(), rows["note"].tolist()
    assert (rows["peak_bytes"] >= 4 * SIZE).all()


def test_a_backend_in_tf32_is_timed_on_every_clock_and_flagged():
    def like_cudnn(x):
        return torch.sin(x.half().float() if torch.backends.cudnn.allow_tf32 else x)

    rows = rows_of(like_cudnn).loc["candidate"]
    assert set(rows["status"]) == {"ok"}, rows["reason"].tolist()
    assert len(rows) == 3 and rows["flags"].str.contains("tf32").all()


def test_a_side_stream_is_found():
    assert "side_stream" in rows_of(on_a_side_stream).loc["candidate", "flags"]["device"].split()


def test_a_wait_for_the_device_is_found_and_never_captured():
    rows = rows_of(lambda x: torch.sin(x) + 0 * x[0].item()).loc["candidate"]
    assert "launch_gaps" in rows.loc["device", "flags"] and rows.loc["wall", "status"] == "ok"
    assert rows.loc["graph", "status"] == "skipped" and "waits for the device" in rows.loc["graph", "reason"]


def test_the_device_clocks_see_more_work():
    rows = rows_of(lambda x: torch.sin(x.clone().clone().clone()), clocks=["device", "graph"])
    assert rows.loc["candidate", "verdict"].tolist() == ["slower", "slower"]


def test_a_device_side_assert_costs_its_own_rows():
    rows = rows_of(out_of_bounds, isolate=True)
    assert set(rows.loc["candidate", "status"]) == {"crashed"}
    assert set(rows.loc["pytorch", "status"]) == {"ok"}


@pytest.mark.real_gpu("compare refuses the virtual GPU")
@pytest.mark.parametrize("clock", ["device", "graph", "wall"])
def test_compare_names_its_clock(clock):
    (x,) = inputs(torch.float32, "cuda")
    assert opbench.compare(x.sin, x.cos, budget=0.1, clock=clock).clock == clock
