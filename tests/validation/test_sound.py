"""Correct code that a careless rule would accuse."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opbench

SOUND = {}


def up(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def matrix(dtype, device, rows=8, cols=64):
    if cols == 0:
        raise ValueError("cols must be positive")
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def with_vectors(count):
    def inputs(dtype, device, rows=8, cols=64):
        vectors = (torch.randn(cols, dtype=dtype, device=device) for _ in range(count))
        return (*matrix(dtype, device, rows, cols), *vectors)

    return inputs


def two_matrices(dtype, device, rows=8, cols=64):
    return matrix(dtype, device, rows, cols) + matrix(dtype, device, rows, cols)


def linear_inputs(dtype, device, rows=8, inner=64, cols=16):
    return tuple(torch.randn(s, dtype=dtype, device=device) for s in ((rows, inner), (cols, inner), (cols,)))


def attention_inputs(dtype, device, seq=16, dim=16):
    if dim == 0 or seq == 0:
        raise ValueError("seq and dim must be positive")
    return tuple(torch.randn(seq, dim, dtype=dtype, device=device) for _ in range(3))


def sound(reference, inputs, **options):
    def add(candidate):
        SOUND[candidate.__name__] = (reference, candidate, inputs, options)
        return candidate

    return add


def sequential_sum(terms):
    """NumPy's cumsum adds one by one in the dtype at hand. Torch's uses float64."""
    total = terms.sum(-1)
    with np.errstate(all="ignore"):
        one_by_one = torch.from_numpy(np.cumsum(terms.detach().numpy(), -1)[..., -1].copy())
    return total + (one_by_one - total.detach()).nan_to_num(0.0, 0.0, 0.0)


@sound(lambda x: up(x).square().sum(-1).to(x.dtype), matrix)
def sequential_sum_of_squares(x):
    return sequential_sum(up(x).square()).to(x.dtype)


@sound(lambda a, b: (up(a) * up(b)).sum(-1).to(a.dtype), two_matrices)
def sequential_dot(a, b):
    return sequential_sum(up(a) * up(b)).to(a.dtype)


def int8_scale(x):
    return up(x).detach().abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127


@sound(lambda x: ((up(x) / int8_scale(x)).round().to(torch.int8), int8_scale(x)), matrix)
def int8_by_reciprocal(x):
    return (up(x) * (1 / int8_scale(x))).round().to(torch.int8), int8_scale(x)


@sound(lambda x: ((up(x) / int8_scale(x)).round() * int8_scale(x)).to(x.dtype).detach(), matrix)
def fake_quant_by_reciprocal(x):
    return ((up(x) * (1 / int8_scale(x))).round() * int8_scale(x)).to(x.dtype).detach()


@sound(lambda x: (up(x) / int8_scale(x)).to(torch.float8_e4m3fn).detach(), matrix)
def fp8_by_reciprocal(x):
    return (up(x) * (1 / int8_scale(x))).to(torch.float8_e4m3fn).detach()


def softmax(x):
    return up(x).softmax(-1).to(x.dtype)


@sound(softmax, matrix)
def softmax_saving_its_rounded_output(x):
    return x.softmax(-1)


@sound(softmax, matrix)
def softmax_scaling_before_it_subtracts(x):
    scaled = up(x) * math.log2(math.e)
    powers = (scaled - scaled.detach().amax(-1, keepdim=True)).exp2()
    return (powers / sequential_sum(powers)[:, None]).to(x.dtype)


def plain_layer_norm(x, weight, bias):
    centred = up(x) - up(x).mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * up(weight) + up(bias)).to(
        x.dtype
    )


@sound(plain_layer_norm, with_vectors(2))
def fused_layer_norm(x, weight, bias):
    return F.layer_norm(up(x), x.shape[-1:], up(weight), up(bias)).to(x.dtype)


sound(fused_layer_norm, with_vectors(2))(plain_layer_norm)


def llama_norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@sound(llama_norm, with_vectors(1))
def norm_in_float64(x, weight):
    return F.rms_norm(x.double(), x.shape[-1:], weight.double(), 1e-6).to(x.dtype)


sound(norm_in_float64, with_vectors(1))(llama_norm)


@sound(lambda a, b: (F.silu(up(a)) * up(b)).to(a.dtype), two_matrices)
def swiglu_in_half(a, b):
    return F.silu(a) * b


@sound(lambda x, w, b: F.linear(up(x), up(w), up(b)).relu().to(x.dtype), linear_inputs)
def linear_relu_in_float64(x, w, b):
    return F.linear(x.double(), w.double(), b.double()).relu().to(x.dtype)


@sound(lambda x, w, b: F.linear(up(x), up(w), up(b)).to(x.dtype), linear_inputs)
def rounds_before_the_bias(x, w, b):
    return (up(x) @ up(w).T).to(x.dtype) + b


@sound(lambda a, b: (up(a) * up(b)).mean().to(a.dtype), two_matrices)
def scalar_mean_of_rounded_products(a, b):
    products = up(a) * up(b)
    rounded = products + (products.to(a.dtype) - products).detach().nan_to_num(0.0, 0.0, 0.0)
    return rounded.mean().to(a.dtype)


def attention(q, k, v):
    return ((up(q) @ up(k).T / math.sqrt(q.shape[-1])).softmax(-1) @ up(v)).to(q.dtype)


@sound(attention, attention_inputs)
def attention_normalised_last(q, k, v):
    scores = (up(q) / math.sqrt(q.shape[-1])) @ up(k).T
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return (weights @ up(v) / weights.sum(-1, keepdim=True)).to(q.dtype)


def causal_attention(q, k, v):
    future = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None]
    return ((up(q) @ up(k).T).masked_fill(future, -math.inf).softmax(-1) @ up(v)).to(q.dtype)


@sound(causal_attention, attention_inputs)
def attention_that_skips_masked_blocks(q, k, v):
    """A NaN in the last value reaches every row of the reference, as zero times NaN."""
    half, wide = len(q) // 2, [up(t) for t in (q, k, v)]
    early = causal_attention(*(t[:half] for t in wide))
    return torch.cat([early, causal_attention(wide[0][half:], *wide[1:])]).to(q.dtype)


@sound(lambda x: up(x).cumsum(-1).to(x.dtype), matrix)
def cumsum_in_two_halves(x):
    left, right = up(x).tensor_split(2, -1)
    return torch.cat([left.cumsum(-1), right.cumsum(-1) + left.sum(-1, keepdim=True)], -1).to(x.dtype)


def refuses_float64(x):
    if x.dtype == torch.float64:
        raise TypeError("no float64 kernel")
    return softmax(x)


@sound(refuses_float64, matrix)
def softmax_against_a_float32_reference(x):
    return softmax_scaling_before_it_subtracts(x)


def check(name, **options):
    reference, candidate, inputs, own = SOUND[name]
    report = opbench.check(
        reference, candidate, inputs=inputs, device="cpu", backends="candidate", **own, **options
    )
    assert report.ok, report
    assert (report.frame.status == "ok").mean() > 0.5


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_passes_quick_probes(name):
    check(name, probes="quick")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", SOUND)
def test_sound_code_passes_full_probes(name, seed, covering_checks):
    check(name, seed=seed)


@pytest.mark.parametrize(("residue", "ok"), [(1e-7, True), (1e-3, False)])
def test_a_gradient_of_zero_may_be_reached_by_cancellation(residue, ok):
    def candidate(x, gate):
        return 2 * x + residue * (gate - gate.detach())

    examples = torch.linspace(-1, 1, 200).reshape(2, 100).unbind()
    report = opbench.check(
        lambda x, gate: 2 * x + 0 * gate, candidate, inputs=examples, only="base", isolate=False
    )
    assert report.ok == ok, report
