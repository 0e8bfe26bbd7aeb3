"""A fault in one of many substitutions is found, and named, in few runs."""

from dataclasses import make_dataclass

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opbench
from opbench import executors, ops

COUNT, WIDTH = 60, 16


class Layer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.weight, self.norm = nn.Parameter(1 + randn(WIDTH) / 10), norm

    def forward(self, x):
        return 0.9 * self.norm(x, self.weight) + 0.1 * x.roll(1, -1)


def calls_the_op(x, weight):
    return ops.rmsnorm(x, weight)


def calls_torch(x, weight):
    return F.rms_norm(x, (WIDTH,), weight, 1e-6)


@pytest.fixture
def plant():
    """Makes a backend go wrong on the call that has a given weight."""
    executor = executors.register(executors.Executor("planted"))

    def plant(weight, fault=lambda result: result.flip(-1)):
        @executor.implement(ops.rmsnorm)
        def _(x, w, eps):
            result = ops.rmsnorm.call_with_backend("cpp", x, w, eps)
            return fault(result) if w is weight else result

    with executors.use(executor):
        yield plant
    executors.deregister(executor)


def counted(model):
    runs = []
    return runs, lambda x: (runs.append(1), model(x))[1]


def test_any_one_of_60_is_found_in_at_most_8_runs(plant):
    model, x = nn.Sequential(*(Layer(calls_the_op) for _ in range(COUNT))), randn(3, WIDTH)
    for index in range(COUNT):
        plant(model[index].weight)
        runs, run = counted(model)
        found = opbench.bisect(run, x)
        assert (found.index, len(found.substitutions)) == (index, COUNT)
        assert found.runs == len(runs) <= 8
    culprit, line = found.culprit, calls_the_op.__code__.co_firstlineno + 1
    assert (culprit.op, culprit.backend, culprit.shapes) == ("rmsnorm", "planted", ((3, WIDTH), (WIDTH,)))
    assert culprit.call_site == f"{__file__}:{line}, in 59"
    assert all(word in repr(found) for word in ("60 of 60", "planted", "float32[3, 16]", culprit.call_site))


def replaced(model):
    def run(x):
        with opbench.replacing(ops.rmsnorm):
            return model(x)

    return run


@pytest.mark.parametrize("how", ["replaced", "fused", "compiled"])
def test_other_kinds_of_substitution(plant, how):
    model = nn.Sequential(*(Layer(calls_the_op if how == "compiled" else calls_torch) for _ in range(9)))
    backend = opbench.FusionExecutor(ops=[ops.rmsnorm]) if how == "fused" else "eager"
    plant(model[6].weight)
    found = opbench.bisect(
        replaced(model) if how == "replaced" else torch.compile(model, backend=backend), randn(WIDTH)
    )
    assert (found.index, found.culprit.backend, len(found.substitutions)) == (6, "planted", 9)
    assert ("reference" if how == "compiled" else "rms_norm") in found.culprit.in_place_of
    assert how == "compiled" or found.culprit.call_site.endswith(", in 6")


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda r: r * torch.nan, "error is inf"), (lambda r: 1 / 0, "raises ZeroDivisionError")],
)
def test_a_nan_and_an_exception_are_wrong(plant, fault, words):
    model = nn.Sequential(*(Layer(calls_the_op) for _ in range(9)))
    plant(model[4].weight, fault)
    found = opbench.bisect(model, randn(3, WIDTH))
    assert found.index == 4
    assert words in found.reason


def test_a_fault_in_a_gradient(plant):
    model = nn.Sequential(*(Layer(calls_the_op) for _ in range(9)))
    plant(model[2].weight, lambda result: 2 * result - result.detach())
    x = randn(3, WIDTH, requires_grad=True)
    assert opbench.bisect(model, x).culprit is None
    assert opbench.bisect(lambda x: torch.autograd.grad(model(x).sin().sum(), x), x).index == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sound_kernels_dropout_and_changed_inputs_are_not_blamed(dtype):
    layers = nn.Sequential(nn.Dropout(0.3, inplace=True), *(Layer(calls_the_op) for _ in range(COUNT)))
    x = randn(32, WIDTH, dtype=dtype)
    before, state = x.clone(), torch.get_rng_state()
    found = opbench.bisect(layers.to(dtype), x)
    assert (found.culprit, found.runs, len(found.substitutions)) == (None, 2, COUNT)
    assert torch.equal(x, before)
    assert torch.equal(state, torch.get_rng_state())


def test_a_tolerance_or_a_judge_of_ones_own(plant):
    model, x = nn.Sequential(*(Layer(calls_the_op) for _ in range(4))), randn(3, WIDTH)
    plant(model[3].weight, lambda result: result * 1.01)
    assert opbench.bisect(model, x).index == 3
    assert opbench.bisect(model, x, tolerance=0.1).culprit is None
    assert (
        opbench.bisect(model, x, is_wrong=lambda out, expected: out.norm() > 1.001 * expected.norm()).index
        == 3
    )


def test_nothing_to_search_is_an_error():
    with pytest.raises(ValueError, match="no substitution"):
        opbench.bisect(torch.sin, randn(3))
    with pytest.raises(ValueError, match="no tensor"):
        opbench.bisect(lambda: None)
    with pytest.raises(ZeroDivisionError):
        opbench.bisect(lambda: 1 / 0)
    with pytest.raises(ValueError, match="tolerance"):
        opbench.bisect(torch.sin, randn(3), tolerance=-1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda out: out.index_fill(-1, torch.tensor(0), -1e9),
        lambda out: out.index_fill(-1, torch.tensor(0), torch.finfo().min),
        lambda out: (make_dataclass("Output", ["logits"])(out), 3),
    ],
)
def test_a_mask_or_a_dataclass_does_not_hide_a_fault(plant, wrap):
    model = nn.Sequential(*(Layer(calls_the_op) for _ in range(4)))
    plant(model[2].weight)
    assert opbench.bisect(lambda x: wrap(model(x)), randn(3, WIDTH)).index == 2


def test_a_gradient_that_is_zero_but_for_rounding_blames_nobody():
    torch.manual_seed(0)
    norm, keys = Layer(calls_the_op), nn.Linear(WIDTH, WIDTH)

    def gradients(x):
        x = norm(x)
        loss = F.scaled_dot_product_attention(x, keys(x), x).square().mean()
        return torch.autograd.grad(loss, [norm.weight, keys.weight, keys.bias])

    assert opbench.bisect(gradients, randn(2, 7, WIDTH)).culprit is None


def test_checkpointing_is_refused_and_nobody_is_blamed(plant):
    model = nn.Sequential(*(Layer(calls_the_op) for _ in range(4)))
    plant(model[2].weight)
    with pytest.raises(RuntimeError, match="checkpointing off"):
        opbench.bisect(
            lambda x: torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sin().sum(), x),
            randn(3, WIDTH, requires_grad=True),
        )
