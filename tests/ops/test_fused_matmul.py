"""`fused_matmul`: every activation and descriptor against PyTorch's own functions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from opbench import ops
from opbench.jit import emulate

ACTIVATIONS = {
    "none": torch.clone,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": torch.nn.GELU("tanh"),
    "silu": functional.silu,
}
BACKENDS = [name for name in ops.fused_matmul.backends if name != "torch_compile"]
inputs = ops.fused_matmul.spec.inputs


def call(backend, *args):
    if backend.startswith("triton"):
        pytest.importorskip("triton")
    return ops.fused_matmul.backends[backend].loader()(*args)


@pytest.fixture(autouse=True, scope="module")
def emulation():
    with emulate():
        yield


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_activation_holds_from_tail_to_tail_and_keeps_nan(backend, activation):
    a = torch.tensor([-1e4, -100, -5, -1, -1e-3, 0, 0.3, 2, 100, 1e4, torch.nan])[:, None]
    result = call(backend, a, torch.ones(1, 1), None, activation)
    torch.testing.assert_close(result, ACTIVATIONS[activation](a), equal_nan=True, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=8)
@given(
    rows=st.lists(st.integers(0, 5), max_size=3),
    n=st.integers(0, 70),
    k=st.integers(0, 70),
    biased=st.booleans(),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_results_and_gradients_at_any_rank(backend, rows, n, k, biased, activation):
    torch.manual_seed(0)
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in ((*rows, k), (k, n), (n,)))
    leaves, upstream = [a, b, bias][: 2 + biased], torch.randn(*rows, n)
    results = (
        call(backend, a, b, bias if biased else None, activation),
        ACTIVATIONS[activation](a @ b + bias * biased),
    )
    found, expected = ((result, *torch.autograd.grad(result, leaves, upstream)) for result in results)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_tiles_in_a_last_short_band_are_all_written():
    a, b, *_ = inputs(torch.float32, "cpu", m=16 * 10 + 3, n=70, k=4)
    narrow = next(name for name in BACKENDS if "block_m=16" in name)
    torch.testing.assert_close(call(narrow, a, b), a @ b)


def test_triton_has_second_and_batched_gradients():
    a, b, bias, _ = inputs(torch.float32, "cpu", m=3, n=4, k=5)
    upstream = torch.randn(2, 3, 4)

    def derivatives(backend):
        result = call(backend, a.requires_grad_(), b.requires_grad_(), bias, "silu")
        batched = torch.autograd.grad(result, a, upstream, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(result.sum(), a, create_graph=True)
        return batched, torch.autograd.grad(first.square().sum(), b)

    torch.testing.assert_close(derivatives("triton"), derivatives("pytorch"))


def test_the_vendors_library_serves_until_triton_is_tuned():
    assert ops.fused_matmul.explain(*inputs(torch.bfloat16, "cpu")).chosen == "vendor"
    assert not any(b.automatic for b in ops.fused_matmul.backends.values() if b.executor == "triton")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 3), torch.ones(4, 5)), r"must be \(..., k\) and \(k, n\)"),
        ((torch.ones(2, 3), torch.ones(3, 5), torch.ones(3)), "bias .* must match"),
        ((torch.ones(2, 3), torch.ones(3, 5), None, "swish"), "unknown activation 'swish'; there are: none"),
        ((torch.ones(2, 3).int(), torch.ones(3, 5).int()), "floating-point"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.fused_matmul(*args)
