"""Properties of the validator's building blocks."""

import math
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.targets.arguments import copy_tensors, same_bits
from opbench.targets.cases import Case
from opbench.validation import Expected, with_gradients
from opbench.validation.measures import size_of
from opbench.validation.probes.layouts import LAYOUTS
from opbench.validation.probes.values import VALUES, masked_row
from opbench.validation.shrinking import shrink
from opbench.validation.time_estimate import TimeEstimator

shapes = st.lists(st.integers(1, 5), max_size=4)
floats = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
layouts = st.sampled_from(
    [f for kind, group in LAYOUTS.items() if kind != "expanded" for f in group.values()]
)


def numbers(shape, dtype):
    return (torch.arange(math.prod(shape)) % 7 + 1).view(shape).to(dtype)


@given(shapes, floats | st.sampled_from([torch.int64, torch.bool, torch.float8_e4m3fn]), layouts)
def test_layouts_and_their_copies_keep_the_values(shape, dtype, layout):
    tensor = numbers(shape, dtype)
    if (moved := layout(tensor)) is not None:
        copy = copy_tensors({"x": moved})["x"]
        assert same_bits(moved, tensor)
        assert same_bits(copy, tensor)
        assert (copy.stride(), copy.storage_offset()) == (moved.stride(), moved.storage_offset())
        assert copy.data_ptr() != moved.data_ptr()


@given(shapes, floats, st.sampled_from([(kind, f) for kind, group in VALUES.items() for f in group.values()]))
def test_value_changes_keep_shape_dtype_and_their_input(shape, dtype, probe):
    kind, change = probe
    tensor = numbers(shape, dtype)
    changed = change(tensor)
    assert (changed.shape, changed.dtype) == (tensor.shape, tensor.dtype)
    assert torch.equal(tensor, numbers(shape, dtype))
    assert changed.isnan().sum() == (kind == "nan")
    assert kind == "nan" or change is masked_row or changed.isfinite().any(-1).all()
    assert kind in ("nan", "masked") or changed.isfinite().all()


@given(st.integers(1, 600_000))
def test_chunked_sizes_agree_with_the_whole(count):
    values = torch.linspace(-3, 2, count, dtype=torch.float64)
    assert size_of(values, values / 2) == pytest.approx(((values / 2).square().mean().sqrt().item(), 1.5))


@given(st.integers(1, 5000), st.integers(0, 3000), st.integers(1, 100))
def test_shrinking_keeps_the_failure_and_drops_what_is_idle(threshold, extra, idle):
    shrunk = shrink({"rows": idle, "cols": threshold + extra}, lambda shape: shape["cols"] >= threshold)
    assert shrunk["rows"] == 1
    assert shrunk["cols"] == threshold


@pytest.mark.parametrize(("warm_seconds", "too_slow"), [(1.0, True), (0.01, False)])
def test_a_slow_first_call_is_timed_again_before_it_rules_out_a_shape(warm_seconds, too_slow):
    def case(cols):
        return Case("op", "float32", "cpu", {"rows": 8, "cols": cols}, {})

    estimator = TimeEstimator(lambda case: warm_seconds)
    estimator.record(case(10), 0.0001)
    estimator.record(case(1000), 1.0)
    assert not estimator.exceeds(case(2000), budget=4)
    assert estimator.exceeds(case(8000), budget=4) == too_slow


def test_expected_judges_results_that_its_caller_computed():
    proxy = opbench.op()(lambda x, w: (x * w).sum(-1))
    chance = torch.Generator().manual_seed(0)
    args = with_gradients(proxy, [torch.randn(shape, generator=chance) for shape in ((64, 999), (999,))])
    upstream = [torch.randn(64, generator=chance)]
    expected = Expected(proxy, args, upstream)
    output = args[0] @ args[1]
    gradients = torch.autograd.grad(output, args, upstream)
    assert expected.fault(output, gradients) is None
    assert "output is off" in expected.fault(output * 1.001, gradients)
    assert "gradient of w" in expected.fault(output, (gradients[0], None))


@pytest.mark.slow
def test_comparing_takes_a_small_multiple_of_the_tensors_memory():
    code = """
        import resource, torch, opbench
        from opbench.validation import Expected
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        x = torch.rand(2**25)
        wrong = x * 3
        expected = Expected(opbench.op()(lambda x: x * 2), [x])
        before = peak()
        assert expected.fault(wrong)
        print((peak() - before) / (x.nbytes + wrong.nbytes))
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, check=True
    )
    assert float(done.stdout) < 8
