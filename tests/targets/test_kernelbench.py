"""Files in KernelBench's format. Their sizes are far too large to allocate."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.targets.kernelbench.resizing import Script
from opbench.targets.loading import load_source
from opbench.targets.resolving import resolve_targets

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, features, hidden):
        super(Model, self).__init__()
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, features)
        self.rate = torch.linspace(0, 1, 2)[0].item()  # which the meta device cannot tell

    def forward(self, x):
        return self.second(self.first(x).tanh()) * table

batch, features = 2**20, 1024 * 1024
hidden = 4 * features
unused = 7
table = torch.ones(batch, features)

def get_inputs():
    return [torch.rand(batch, features)]

def get_init_inputs():
    return [features, hidden]

if __name__ == "__main__":
    raise SystemExit
"""
SOLUTION = """
import torch
from torch import nn
from torch.nn.functional import linear

BLOCK = 128

class ModelNew(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        {}

    def forward(self, x):
        return {}
"""
LAYERS = "self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, features)"
PLAIN = "self.second(self.first(x).tanh())"
SOUND = {
    "alike": (LAYERS, PLAIN),
    "reordered": (
        "self.second, self.first = nn.Linear(hidden, features), nn.Linear(features, hidden)",
        PLAIN,
    ),
    "renamed": (
        "self.w = nn.Parameter(torch.empty(hidden, features)); self.b = nn.Parameter(torch.randn(hidden)); "
        "self.out = nn.Linear(hidden, features)",
        "self.out(linear(x, self.w, self.b).tanh())",
    ),
    "folded": (
        f"{LAYERS}; self.second.weight = nn.Parameter(self.second.weight * 2)",
        "self.second(self.first(x).tanh() / 2)",
    ),
}
SMALL = {"only": "base", "shapes": {"batch": 3, "features": 5}, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def _meta_device_started():
    torch.empty(2, 2, device="meta").tanh() * 2  # or each worker that is forked from here would


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("problem.py").write_text(PROBLEM)
    Path("solution.py").write_text(SOLUTION.format(LAYERS, PLAIN))


@pytest.mark.parametrize("kind", SOUND)
def test_both_sides_have_the_same_weights(kind):
    Path("solution.py").write_text(SOLUTION.format(*SOUND[kind]))
    report = opbench.check("problem.py", "solution.py", **SMALL)
    assert report.ok, report
    assert set(report.frame["shape"]) == {"batch=3 features=5"}


def test_one_file_is_probed_at_small_sizes_and_a_fault_can_be_reproduced():
    Path("both.py").write_text(PROBLEM + SOLUTION.format(LAYERS, f"{PLAIN} + (len(x) == 3)"))
    (target,) = resolve_targets("both.py")
    assert target.dimensions == {"batch": 2**20, "features": 2**20}
    assert 4 < min(target.probed_shape.values()) <= max(target.probed_shape.values()) <= 256
    failures = opbench.check(target, probes="quick", only=["base", "shape.odd"], device="cpu").failures
    assert failures[["probe", "shrunk_shape"]].values.tolist() == [["shape.odd", "batch=3 features=1"]]
    assert "--shape batch=3,features=1" in failures.reproduce.iloc[0]


def test_timing_takes_the_given_sizes_and_refuses_those_that_do_not_fit():
    shapes = [{"batch": 4, "features": 8}, {}]
    frame = opbench.bench(["problem.py", "solution.py"], shapes=shapes, budget=0.01, device="cpu").frame
    assert list(frame.status) == ["ok", "ok", "skipped", "skipped"]
    assert "too large for memory" in frame.reason.iloc[-1]
    assert frame.bytes_moved.iloc[0] == 4 * (2 * 4 * 8 + 2 * 8 * 32 + 32 + 8)


def test_a_solution_that_cannot_be_built_is_the_one_at_fault():
    Path("solution.py").write_text(SOLUTION.format("1 / 0", PLAIN))
    frame = opbench.check("solution.py:problem=problem.py", **SMALL).frame
    assert dict(zip(frame.backend, frame.status, strict=True)) == {"candidate": "error", "pytorch": "ok"}
    assert "solution.py, line 11" in frame.reason[0]


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ("problem.py", "no ModelNew"),
        ("solution.py", "name its problem"),
        ("solution.py:problem=solution.py", "does not define Model"),
        ("problem.py:problem=problem.py", "does not define ModelNew"),
        ("solution.py:problem=broken.py", "SyntaxError"),
        ("solution.py:problem=absent.py", "no such file"),
        (["solution.py", "problem.py"], "name its problem"),
    ],
)
def test_mistakes(targets, words):
    Path("broken.py").write_text("class Model(")
    with pytest.raises(UsageError, match=words):
        resolve_targets(targets)


SIZES = """
height = width = {height}
depth, (rank, _) = {depth}, (2, 0.5)
shape = (height, {shape_1}, 1)
widths = [{widths_0}] * rank
widths.append(depth)
step = 1
area = height * width * step
step = 5
def volume(scale=depth): return area * scale
def get(): return volume(), shape, widths, step
"""


@given(st.fixed_dictionaries(dict.fromkeys(["height", "depth", "shape_1", "widths_0"], st.integers(0, 99))))
def test_overriding_a_size_is_like_editing_the_file(tmp_path_factory, sizes):
    path = tmp_path_factory.getbasetemp() / "sizes.py"
    path.write_text(SIZES.format(height=2, depth=3, shape_1=4, widths_0=5))
    script, edited = Script(path), {}
    defaults = script.sizes_behind(["get"])
    script.prepare(defaults)
    exec(SIZES.format(**sizes), edited)
    assert script.run(defaults | sizes | {"width": sizes["height"]})["get"]() == edited["get"]()


def test_what_no_size_affects_runs_once(capsys):
    Path("once.py").write_text(
        "n = 4\nprint('building')\ndef kernel(n): return n\ndef get(): return kernel(n)"
    )
    script = Script(Path("once.py"))
    script.prepare(script.sizes_behind(["get"]))
    assert [script.run({"n": n})["get"]() for n in (1, 2)] == [1, 2]
    assert capsys.readouterr().out == "building\n"


NORMS = """
import torch
from torch import nn
from torch.nn import functional as F
class Model(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.linear, self.a, self.b = nn.Linear(n, n), nn.LayerNorm(n), nn.LayerNorm(n)
        self.bn = nn.BatchNorm1d(n)
    def forward(self, x): return self.b(self.a(self.bn(self.linear(x))).tanh())
class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope * (1 - x.tanh() ** 2)
        return x.tanh()
    @staticmethod
    def backward(ctx, g): return g * ctx.slope, None
class ModelNew(Model):
    def __init__(self, n):
        super().__init__(n)
        {}
    def forward(self, x):
        h = {}
        return {}
rows, n = 6, 8
def get_inputs(): return [torch.rand(rows, n)]
def get_init_inputs(): return [n]
"""
BN, REST = "self.bn(self.linear(x))", "self.b(self.a(h).tanh())"
BY_HAND = "F.layer_norm(self.a(h).tanh(), [n])"
SOLUTIONS = {
    "ignores a weight": ("pass", BN, f"{BY_HAND} + self.b.bias", "output is off"),
    "takes the wrong norm": ("pass", BN, "self.a(self.a(h).tanh())", "output is off"),
    "forgets the statistics": (
        "self.bn.momentum = 0",
        BN,
        REST,
        "self.bn.running_mean after the call",
    ),
    "has a wrong backward": ("pass", BN, "self.b(Tanh.apply(self.a(h), 2))", "gradient of"),
    "never trains a weight": (
        "pass",
        BN,
        f"{BY_HAND} * self.b.weight.detach() + self.b.bias",
        "gradient of self.b.weight",
    ),
    "has a right backward": ("pass", BN, "self.b(Tanh.apply(self.a(h), 1))", ""),
    "counts no batches": (
        "pass",
        "F.batch_norm(self.linear(x), *[*self.bn.buffers()][:2], *self.bn.parameters(), True)",
        REST,
        "",
    ),
    "is detached": ("pass", BN, f"{REST}.detach()", ""),
    "leaves autograd midway": ("pass", BN, "self.b(self.a(h).detach().tanh())", ""),
    "works in place": ("pass", BN, "self.b(self.a(h).tanh().mul_(2).div_(2))", ""),
    "writes behind autograd's back": (
        "import numpy",
        "self.a(self.bn(self.linear(x))); v = h.detach().numpy(); v[:] = h.detach().tanh()",
        "self.b(h)",
        "",
    ),
    "derives a buffer": (
        "self.register_buffer('twice', self.b.weight.detach() * 2)",
        BN,
        f"{BY_HAND} * self.twice / 2 + self.b.bias",
        "",
    ),
    "derives from a layer that it drops": (
        "self.g, self.c = self.b.weight.data - 1, self.b.bias.data.view(1, -1); del self.b",
        BN,
        f"{BY_HAND} * (self.g + 1) + self.c",
        "",
    ),
    "scales in place": ("self.b.weight.data *= 2; self.b.bias.data *= 2", BN, f"{REST} / 2", ""),
    "transposes": (
        "self.w = nn.Parameter(self.linear.weight.t().contiguous()); "
        "self.c = self.linear.bias; del self.linear",
        "self.bn(x @ self.w + self.c)",
        REST,
        "",
    ),
    "keeps addresses for a graph": (
        "self.at = {}  # as a CUDAGraph does",
        f"{BN}; now = [w.data_ptr() for w in self.state_dict().values()]; torch.empty(8)",
        f"{REST} * (torch.is_grad_enabled() or self.at.setdefault(0, now) == now)",
        "",
    ),
    "caches at its first call": (
        "self.w = None",
        "self.bn(x @ vars(self).setdefault('t', self.linear.weight.detach().t().clone()) + self.linear.bias)",
        REST,
        "",
    ),
}


@pytest.mark.parametrize("kind", SOLUTIONS)
def test_weights_buffers_and_gradients(kind):
    *code, words = SOLUTIONS[kind]
    Path("norms.py").write_text(NORMS.format(*code))
    (proxy,) = load_source(str(Path("norms.py").resolve()))
    report = opbench.check(
        proxy, only=["base", "contract.repeat"], probes="quick", device="cpu", isolate=False
    )
    assert report.ok != bool(words), report
    assert not words or report.failures.reason.iloc[0].startswith(words), report


TILED = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x.sum(-1)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        assert {}
        return x.sum(-1)
a, b, n = 256, 256, 384
def get_inputs(): return [torch.rand(a, b, n)]
def get_init_inputs(): return []
"""


def test_base_is_a_size_that_the_solution_takes():
    Path("tiled.py").write_text(TILED.format("x.shape[0] >= 128 and x.shape[2] % 64 == 0"))
    report = opbench.check("tiled.py", only=["base", "shape.one"], probes="quick", device="cpu")
    assert report.ok, report
    assert set(report.frame.query("probe == 'base'")["shape"]) == {"a=128 b=32 n=192"}
    assert "refusal" in set(report.frame.level)


def test_a_solution_that_takes_no_size_fails_at_the_small_one():
    Path("tiled.py").write_text(TILED.format("False").replace("256, 256", "32, 32"))
    failures = opbench.check("tiled.py", only="base", device="cpu").failures
    assert failures[["backend", "status"]].values.tolist() == [["candidate", "error"]]
    assert failures["shape"].iloc[0] != "a=32 b=32 n=384"
