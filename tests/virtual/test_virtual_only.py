"""What is true of the virtual GPU alone, or would spoil a card's context for later tests."""

import math

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.dispatch.devices import has_card
from opbench.virtual.card import unsupported_in

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(has_card(), reason="about the virtual GPU")]

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.T,
    lambda a, b: a.flip(0),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a @ b,
    lambda a, b: a.view(torch.int32).view(torch.float32),
    lambda a, b: a.sort(1).values,
    lambda a, b: a.transpose_(0, 1),
    lambda a, b: torch.sub(a.clone(), b.clone(), out=a),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: torch.view_as_real(torch.complex(a, b).conj().clone())[..., 1],
]
programs = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), max_size=8)


def run(program, first):
    values = [first.view(3, 3)]
    for step, a, b in program:
        values.append(step(values[a % len(values)], values[b % len(values)]))
    return values


def layouts(values):
    storages = [value.untyped_storage().data_ptr() for value in values]
    return [
        (v.stride(), v.storage_offset(), storages.index(s)) for v, s in zip(values, storages, strict=True)
    ]


@given(programs)
def test_values_layouts_and_aliases_are_those_of_the_cpu(program):
    on_cpu, on_gpu = (run(program, torch.linspace(-1, 1, 9, device=device)) for device in ("cpu", "cuda"))
    assert all(value.is_cuda for value in on_gpu) and layouts(on_gpu) == layouts(on_cpu)
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@given(programs)
def test_a_replay_gives_what_eager_gives(program):
    graph, first = torch.cuda.CUDAGraph(), torch.zeros(9, device="cuda")
    with torch.cuda.graph(graph):
        captured = run(program, first)
    assert not first.any()
    first.copy_(torch.linspace(-1, 1, 9))
    graph.replay()
    torch.testing.assert_close(captured, run(program, torch.linspace(-1, 1, 9)), check_device=False)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x + torch.ones(2).cuda(),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_a_wait_spoils_a_capture(wait):
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            wait(x)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()
    assert x.sum().item() == 2


def test_there_is_one_card():
    assert torch.cuda.device_count() == 1 and torch.cuda.get_device_capability() == (8, 9)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")


def test_a_limit_says_whose_it_is():
    with pytest.raises(NotImplementedError) as raised:
        torch.ones(2, device="cuda").to_sparse()
    assert (
        unsupported_in(raised.value)
        == "not supported on the virtual GPU: sparse, nested and quantized tensors"
    )


def test_nothing_times_it():
    x = torch.ones(8, device="cuda")
    assert math.isnan(triton.testing.do_bench(lambda: x.add_(1))) and x[0].item() == 2
    with pytest.raises(ValueError, match="never timed"):
        opbench.compare(x.sin, x.cos)
    for options in ({"device": "cuda", "inputs": (x.cpu(),)}, {"inputs": (x,)}):
        frame = opbench.bench(torch.sin, torch.sin, **options).frame
        assert set(frame["status"]) == {"skipped"} and frame["median_us"].isna().all()


def test_a_cpu_timing_that_goes_through_it_is_skipped():
    timings = opbench.bench(
        torch.sin,
        lambda x: x.cuda().sin().cpu(),
        inputs=(torch.ones(8),),
        device="cpu",
        isolate=False,
        budget=0.01,
    )
    assert timings.frame.set_index("backend")["status"].to_dict() == {"candidate": "skipped", "pytorch": "ok"}
