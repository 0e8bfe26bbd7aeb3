"""What the stand-in cannot show. These need a card."""

import pytest
import torch

import opbench

pytestmark = pytest.mark.gpu


def inputs(dtype, device, size=1 << 24):
    return (torch.randn(size, dtype=dtype, device=device),)


def sine(x):
    return torch.sin(x)


def on_a_side_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.sin(x)


def out_of_bounds(x):
    return x[torch.full((1,), 2 * len(x), device=x.device)] + x


def rows_of(candidate, **options):
    timings = opbench.bench(sine, candidate, inputs=inputs, dtypes="float32", budget=0.2, **options)
    return timings.frame.set_index(["backend", "clock"]).sort_index()


def test_all_clocks_run_forward_and_backward():
    rows = rows_of(sine, directions=["forward", "forward+backward"])
    assert set(rows["status"]) == {"ok"}, rows["reason"].tolist()
    assert len(rows) == 12 and not rows["suspect"].any()
    assert not rows["flags"].str.contains("side_stream|launch_gaps").any(), rows["note"].tolist()
    assert (rows["peak_bytes"] >= 4 << 24).all()


def test_a_side_stream_is_found():
    assert "side_stream" in rows_of(on_a_side_stream).loc["candidate", "flags"]["device"].split()


def test_a_device_side_assert_costs_its_own_rows():
    rows = rows_of(out_of_bounds)
    assert set(rows.loc["candidate", "status"]) == {"crashed"}
    assert set(rows.loc["pytorch", "status"]) == {"ok"}


@pytest.mark.parametrize("clock", ["device", "graph", "wall"])
def test_compare_names_its_clock(clock):
    (x,) = inputs(torch.float32, "cuda")
    assert opbench.compare(x.sin, x.cos, budget=0.1, clock=clock).clock == clock
