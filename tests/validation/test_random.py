"""Random ops: any generator passes, and a wrong distribution, shared numbers or another mask does not."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opbench
from opbench.validation import Expected
from opbench.validation.answers.rank_test import lies_above

P = 0.25


def matrices(count):
    def inputs(dtype, device, rows=8, cols=64):
        if not cols:
            raise ValueError("cols must be positive")
        return tuple(torch.randn(rows, cols, dtype=dtype, device=device) for _ in range(count))

    return inputs


def heads(dtype, device, seq=16, dim=8):
    return matrices(3)(dtype, device, seq, dim)


def uniform(shape):
    """From a fresh seed, as a kernel's Philox is."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(int(torch.randint(2**31, ()))))


def dropping(draw=uniform, p=P, scale=1 / (1 - P)):
    return lambda x: (x.float() * (draw(x.shape) >= p) * scale).to(x.dtype)


def dropout(x):
    return F.dropout(x, P)


class TwoMasks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return dropping()(x)

    @staticmethod
    def backward(ctx, upstream):
        return dropping()(upstream)


class LastMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        LastMask.mask = (uniform(x.shape) >= P) / (1 - P)
        return x * LastMask.mask

    @staticmethod
    def backward(ctx, upstream):
        return upstream * LastMask.mask


def with_residual(drop):
    return lambda x, residual: (drop(F.gelu(x.float() + 0.5)) + residual).to(x.dtype)


def with_norm(drop):
    return lambda x, residual: F.layer_norm(drop(x.float()) + residual, x.shape[1:]).to(x.dtype)


def attention(drop):
    return lambda q, k, v: (drop((q.float() @ k.float().T / q.shape[1] ** 0.5).softmax(-1)) @ v.float()).to(
        q.dtype
    )


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=P)


def with_mask(draw):
    def call(x):
        keep = draw(x.shape) >= P
        return x * keep / (1 - P), keep

    return call


def multinomial(x):
    return torch.multinomial(x.float().softmax(-1), 1)


def gumbel(x, draw=uniform, temperature=1.0):
    noise = -(-draw(x.shape).clamp(min=1e-20).log()).log()
    return (x.float() / temperature + noise).argmax(-1, keepdim=True)


def top_p(sample, p=0.7, **stable):
    def call(x):
        values, indices = x.float().sort(dim=-1, descending=True, **stable)
        probs = values.softmax(-1)
        return indices.gather(-1, sample(values.masked_fill(probs.cumsum(-1) - probs > p, -math.inf)))

    return call


def rounding(draw):
    return lambda x: (x.float().clamp(-7, 7) * 16 + draw(x.shape)).floor().to(torch.int8)


def to_bfloat16(draw):
    return lambda x: (
        ((x.detach().float().contiguous().view(torch.int32) + draw(x.shape)) & -65536)
        .view(torch.float32)
        .bfloat16()
    )


def low_bits(shape):
    return torch.randint(1 << 16, shape, dtype=torch.int32)


def noisy(x):
    return x + torch.randn_like(x) / 2


def from_numpy(shape):
    return torch.from_numpy(np.random.rand(*shape))


def from_python(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(random.getrandbits(32)))


def constant(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def reseeding(shape):
    torch.manual_seed(random.getrandbits(32))
    return torch.rand(shape)


def one_row(shape):
    return uniform(shape[-1:]).expand(shape)


def one_block(shape):
    return uniform(1024)[torch.arange(math.prod(shape)) % 1024].view(shape)


def barely_advancing(shape, offsets=itertools.cycle(range(0, 40_000, 4))):  # noqa: B008
    return constant(math.prod(shape) + (offset := next(offsets)))[offset:].view(shape)


ONE, TWO = matrices(1), matrices(2)
SOUND = {
    "dropout": (dropout, dropping(), ONE),
    "NumPy": (dropout, dropping(from_numpy), ONE),
    "Python": (dropout, dropping(from_python), ONE),
    "8 bits": (lambda x: F.dropout(x, 0.1), dropping(p=26 / 256, scale=1 / 0.9), ONE),
    "returned mask": (with_mask(torch.rand), with_mask(uniform), ONE),
    "whole rows": (
        lambda x: x * (torch.rand(len(x), 1) >= P) / (1 - P),
        dropping(lambda s: uniform((s[0], 1))),
        ONE,
    ),
    "residual": (with_residual(dropout), with_residual(dropping()), TWO),
    "norm": (with_norm(dropout), with_norm(dropping()), TWO),
    "attention": (sdpa, attention(dropping()), heads),
    "sampling": (multinomial, gumbel, ONE),
    "top-p": (top_p(multinomial), top_p(gumbel, stable=True), ONE),
    "rounding": (rounding(torch.rand), rounding(uniform), ONE),
    "to bfloat16": (to_bfloat16(low_bits), to_bfloat16(lambda s: (uniform(s) * 65536).int()), ONE),
    "noise": (noisy, lambda x: (x + torch.from_numpy(np.random.randn(*x.shape)) / 2).to(x.dtype), ONE),
}
# The sound case that each stands in for, the probe that finds it, and the kind of fault.
FAULTY = {
    "no scale": ("dropout", dropping(scale=1), "base", "value"),
    "drops nothing": ("dropout", dropping(p=0), "base", "constant seed"),
    "drops too much": ("dropout", dropping(p=0.3), "contract.random", "distribution"),
    "constant seed": ("dropout", dropping(constant), "contract.random", "constant seed"),
    "reseeds": ("dropout", dropping(reseeding), "contract.random", "global state"),
    "one mask for all rows": ("dropout", dropping(one_row), "contract.random", "dependence"),
    "one mask for all blocks": ("dropout", dropping(one_block), "contract.random", "dependence"),
    "offset barely advances": ("dropout", dropping(barely_advancing), "contract.random", "dependence"),
    "backward draws again": ("dropout", TwoMasks.apply, "contract.random", "mask"),
    "backward takes the last mask": ("dropout", LastMask.apply, "contract.random", "mask"),
    "wrong mask": ("returned mask", lambda x: (dropping()(x), uniform(x.shape) >= P), "base", "value"),
    "drops the residual": ("residual", lambda x, r: dropping()(F.gelu(x + 0.5) + r), "base", "value"),
    "norm's backward draws again": ("norm", with_norm(TwoMasks.apply), "contract.random", "mask"),
    "norm shares rows": ("norm", with_norm(dropping(one_row)), "contract.random", "dependence"),
    "norm transposed": (
        "norm",
        lambda x, r: with_norm(dropping())(x, r).T.reshape(x.shape),
        "base",
        "distribution",
    ),
    "attention without scale": ("attention", attention(dropping(scale=1)), "contract.random", "distribution"),
    "attention shares rows": ("attention", attention(dropping(one_row)), "contract.random", "dependence"),
    "attention's backward draws again": ("attention", attention(TwoMasks.apply), "contract.random", "mask"),
    "temperature": ("sampling", lambda x: gumbel(x, temperature=0.7), "contract.random", "distribution"),
    "shared Gumbel noise": ("sampling", lambda x: gumbel(x, one_row), "contract.random", "dependence"),
    "unwritten": ("sampling", lambda x: torch.empty(len(x), 1, dtype=torch.int64), "base", "constant seed"),
    "nucleus too wide": ("top-p", top_p(gumbel, p=0.75), "contract.random", "distribution"),
    "biased rounding": ("rounding", rounding(lambda s: uniform(s) * 0.8), "contract.random", "distribution"),
    "too few bits": (
        "to bfloat16",
        to_bfloat16(lambda s: low_bits(s) >> 1),
        "contract.random",
        "distribution",
    ),
    "uniform noise": (
        "noise",
        lambda x: x + (uniform(x.shape) - 0.5) * 3**0.5,
        "contract.random",
        "distribution",
    ),
}
QUICK = {
    "dropout",
    "no scale",
    "constant seed",
    "reseeds",
    "backward draws again",
    "norm transposed",
    "sampling",
}


def cases(table):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in table]


@pytest.fixture
def check(tmp_path):
    def run(reference, candidate, inputs, **options):
        options = {"dtypes": "float32", "isolate": False, "artifacts": tmp_path} | options
        return opbench.check(reference, candidate, inputs=inputs, backends="candidate", **options)

    return run


@pytest.mark.parametrize("name", cases(SOUND))
def test_other_draws_pass(name, check):
    only = ["base", "shape.empty", "contract.random"]
    report = check(*SOUND[name], only=only, probes="quick", strict=True)
    assert report.ok, report
    assert report.frame.set_index("probe").status["contract.random"] == "ok"


@pytest.mark.parametrize("name", cases(FAULTY))
def test_fault_is_found(name, check, monkeypatch):
    monkeypatch.setattr("opbench.validation.shrinking.Shrinker.__call__", lambda _, shape, *rest: dict(shape))
    sound, candidate, probe, kind = FAULTY[name]
    reference, _, inputs = SOUND[sound]
    report = check(reference, candidate, inputs, only=probe)
    assert list(report.failures.kind) == [kind], report


def test_sampling_from_the_top_k_may_break_ties_in_any_way(check):
    def top_k(select):
        def sample(x):
            indices = select(x)
            return indices.gather(1, multinomial(x.gather(1, indices)))

        return sample

    def from_the_middle(x):
        return (x.roll(-30, 1).argsort(dim=1, descending=True, stable=True)[:, :4] + 30) % 64

    reference = top_k(lambda x: x.topk(4).indices)
    report = check(reference, top_k(from_the_middle), (torch.zeros(8, 64),), only="base")
    assert report.ok
    assert "breaks ties" in report.frame.left_out.item()


def test_the_probe_does_not_apply_to_other_ops(check):
    report = check(torch.sin, torch.sin, ONE, only="contract.random")
    assert list(report.frame.cause) == ["not_applicable"]


def test_an_op_that_takes_its_seed_may_repeat_but_must_use_it(check):
    def inputs(dtype, device):
        return torch.randn(8, 64, dtype=dtype, device=device), 5

    def seeded(change):
        def call(x, seed):
            return dropping(lambda s: torch.rand(s, generator=torch.Generator().manual_seed(change(seed))))(x)

        return call

    options = {"only": "contract.random", "probes": "quick", "backward": False}
    assert check(seeded(int), seeded(lambda seed: seed + 1), inputs, **options).ok
    assert (
        "it ignores seed" in check(seeded(int), seeded(lambda _: 1), inputs, **options).failures.reason.item()
    )


def test_a_seed_may_be_drawn_where_the_reference_needs_none(check):
    def inputs(dtype, device, p=0.0):
        return torch.randn(8, 64, dtype=dtype, device=device), p

    op = opbench.op(inputs=inputs, variants={"p": [0.0, P]})(lambda x, p: F.dropout(x, p) * 1)
    op.register("candidate")(lambda x, p: dropping(p=p, scale=1 / (1 - p))(x))
    assert opbench.check(op, backends="candidate", dtypes="float32", only="base", isolate=False).ok


@pytest.mark.parametrize("name", ["dropout", "norm"])
def test_timing_accepts_other_draws_and_no_gross_fault(name):
    reference, candidate, inputs = SOUND[name]
    torch.manual_seed(0)
    args = inputs(torch.float32, "cpu", 64, 64)
    expected = Expected(opbench.op()(reference), args)
    assert expected.fault(candidate(*args)) is None
    assert expected.fault(candidate(*args) * 2)
    assert expected.fault(args[0] / (1 - P))


@pytest.mark.parametrize("levels", [2, 1000])
def test_the_rank_test_keeps_its_rate_of_false_alarms(levels):
    ours, theirs = torch.randint(levels, (2, 32, 10_000), generator=torch.Generator().manual_seed(0))
    assert lies_above(ours, theirs, 0, 0.01).double().mean() <= 0.01
    assert lies_above(ours + levels, theirs, 0, 1e-12).all()
    assert not lies_above(ours + levels, theirs, 2 * levels, 0.01).any()
