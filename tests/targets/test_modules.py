"""A module against a module."""

import copy
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import opbench
from opbench.targets.modules import weights

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
BASE = {"inputs": (X,), "only": "base", "isolate": False}


class Custom(nn.Module):
    def __init__(self, function, buffers=None, **parameters):
        super().__init__()
        self.function = function
        for name, values in parameters.items():
            self.register_parameter(name, nn.Parameter(values))
        for name, values in (buffers or {}).items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.function(self, x)


def norm(function):
    return Custom(function, shift=torch.zeros(1, 8), gain=torch.ones(8))


def first_failure(reference, candidate, **options):
    failures = opbench.check(reference, candidate, **BASE | options).failures
    return "" if failures.empty else failures.reason.iloc[0]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda m, x: functional.layer_norm(x, [8]) * m.gain + m.shift, ""),
        (lambda m, x: functional.layer_norm(x, [8]) + m.shift, "output is off"),
        (lambda m, x: functional.layer_norm(x, [8]) * m.gain, "output is off"),
        (lambda m, x: functional.layer_norm(x, [8]) * m.gain.detach() + m.shift, "gradient of self.weight"),
    ],
)
def test_weights_are_copied_made_telling_and_differentiated(function, words):
    reason = first_failure(nn.LayerNorm(8), norm(function))
    assert reason.startswith(words)
    assert bool(reason) == bool(words)


def batch_norm(momentum):
    def forward(m, x):
        m.running_mean = m.running_mean.lerp(x.detach().mean(0), momentum)
        m.running_var = m.running_var.lerp(x.detach().var(0), 0.1)
        return functional.batch_norm(x, None, None, training=True)

    return Custom(forward, {"running_mean": torch.zeros(8), "running_var": torch.ones(8)})


def test_buffers_are_judged_whether_written_or_reassigned_and_the_users_modules_stay():
    reference, candidate = nn.BatchNorm1d(8, affine=False), batch_norm(0.1)
    assert opbench.check(reference, candidate, **BASE | {"only": ["base", "contract"]}).ok
    assert first_failure(reference, batch_norm(0.9)).startswith("self.running_mean after the call")
    assert not reference.num_batches_tracked
    assert not (reference.running_mean.any() or candidate.running_mean.any())
    assert first_failure(reference.eval(), Custom(lambda m, x: x * (1 + 1e-5) ** -0.5)) == ""
    ignores = Custom(lambda m, x: x * (1 + 1e-5) ** -0.5, dict(reference.named_buffers()))
    assert first_failure(reference, ignores).startswith("output is off")


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.Linear(8, 3), (X,)),
        (lambda: nn.LSTM(8, 4, num_layers=2), (X,)),
        (lambda: nn.MultiheadAttention(8, 2), {"query": X, "key": X + 1, "value": -X, "need_weights": False}),
        (lambda: nn.Embedding(5, 3), torch.tensor([1, 4, 1])),
        (lambda: nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.PReLU()), (X,)),
    ],
)
def test_layers_with_their_own_random_weights_agree_in_any_dtype(make, inputs):
    report = opbench.check(make(), make(), **BASE | {"inputs": inputs, "dtypes": ["float32", "bf16"]})
    assert set(report.frame.status) == {"ok"}, report
    assert set(report.frame.oracle) == {"float64"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module():
    assert first_failure(nn.LayerNorm(8), torch.jit.script(nn.LayerNorm(8))) == ""
    assert first_failure(torch.jit.script(nn.LayerNorm(8)), norm(lambda m, x: functional.layer_norm(x, [8])))


def test_a_module_against_itself_says_so():
    layer = nn.LayerNorm(8)
    assert "no kernel was checked" in opbench.check(layer, layer, **BASE).headline()


def test_weights_in_another_form():
    linear = nn.Linear(8, 8)
    weight, bias = linear.weight.detach(), linear.bias.detach()
    assert not first_failure(
        linear, Custom(lambda m, x: x @ m.weight + m.b, weight=weight.t().clone(), b=bias)
    )
    fused = Custom(lambda m, x: x @ m.both[:8] + m.both[8], both=torch.cat([weight.t(), bias[None]]))
    assert opbench.check(linear, fused, **BASE).ok
    padded = Custom(lambda m, x: x @ m.w[:, :8] + m.bias, w=torch.ones(8, 9), bias=bias)
    report = opbench.check(linear, padded, **BASE)
    assert not report.ok
    assert "no place for the reference's weight weight (8, 8); its spare weights are: w (8, 9)" in str(report)


def test_a_module_that_holds_a_lock_a_closure_and_a_counter():
    class Stepping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.steps, self.lock = nn.Parameter(torch.ones(8)), 0, threading.Lock()
            self.scaled = lambda x: x * self.weight

        def forward(self, x):
            self.steps += 1
            return self.scaled(x) * self.steps

    reference = Stepping()
    assert opbench.check(reference, Stepping(), **BASE | {"only": ["base", "contract.repeat"]}).ok
    assert first_failure(reference, Custom(lambda m, x: x * 1, weight=torch.ones(8))).startswith(
        "output is off"
    )
    assert reference.steps == 0


def test_probes_leave_the_weights_as_they_are():
    def insists(m, x):
        assert m.weight.is_contiguous() and m.weight.storage_offset() == 0 and m.weight.abs().max() < 1
        return functional.linear(x, m.weight)

    reference, candidate = nn.Linear(8, 4, bias=False), Custom(insists, weight=torch.ones(4, 8))
    options = {"only": ["layout", "values.huge", "argument"], "probes": "quick", "strict": True}
    assert opbench.check(reference, candidate, **BASE | options).ok


def test_a_module_as_an_argument_has_its_gradients_and_buffers_judged():
    def detached(x, layer):
        return functional.linear(x, layer.weight.detach(), layer.bias)

    inputs = (X, nn.Linear(8, 2))
    assert first_failure(lambda x, layer: layer(x), detached, inputs=inputs).startswith(
        "gradient of layer.weight"
    )
    inputs = (X, nn.BatchNorm1d(8))
    reason = first_failure(lambda x, layer: layer(x), lambda x, m: copy.deepcopy(m)(x), inputs=inputs)
    assert reason.startswith("layer.running_mean after the call")


FILE = """
import torch
def inputs(dtype, device, rows=4): return {"input": torch.randn(rows, 8, dtype=dtype, device=device)}
class Norm(torch.nn.BatchNorm1d):
    def forward(self, x): return super().forward(x)
reference, candidate = torch.nn.BatchNorm1d(8), Norm(8, momentum=%s)
checker = lambda x: x.ndim == 2
flops = lambda x: x.numel()
"""


@pytest.mark.parametrize(("momentum", "status"), [(0.1, "ok"), (0.2, "wrong")])
def test_modules_in_a_file_are_timed_and_checked(tmp_path, momentum, status):
    (path := tmp_path / "norm.py").write_text(FILE % momentum)
    options = {
        "dtypes": "bf16",
        "device": "cpu",
        "budget": 0.01,
        "directions": ["forward", "forward+backward"],
    }
    frame = opbench.bench(path, **options).frame
    assert set(frame.query("backend == 'candidate'").status) == {status}, list(frame.reason)
    assert set(frame.query("backend == 'pytorch'").status) == {"ok"}


@given(st.permutations(range(5)), st.booleans())
def test_weights_pair_up_by_value_in_any_order(order, keeps_names):
    theirs = {f"w{index}": nn.Parameter(torch.full([2 + index % 2], float(index))) for index in range(5)}
    own = {f"{'w' if keeps_names else 'v'}{index}": copy.deepcopy(theirs[f"w{index}"]) for index in order}
    assert weights.pair_up(own, theirs) == {name: f"w{name[1]}" for name in own}


def test_equal_weights_pair_up_by_their_layers_names():
    theirs, own = (
        {name: nn.Parameter(torch.ones(3)) for name in names}
        for names in (["norm1.weight", "norm2.weight"], ["gain_2", "gain_1"])
    )
    assert weights.pair_up(own, theirs) == {"gain_1": "norm1.weight", "gain_2": "norm2.weight"}


@pytest.mark.parametrize("spare", [{}, {"scratch": torch.zeros(32)}])
def test_a_module_that_lacks_a_constant_weight_is_wrong(spare):
    no_bias = Custom(lambda m, x: nn.functional.layer_norm(x, (8,), m.weight), weight=torch.ones(8), **spare)
    report = opbench.check(nn.LayerNorm(8), no_bias, **BASE)
    assert not report.ok
    assert "no place for the reference's weight bias" in str(report)
