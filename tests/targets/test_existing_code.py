"""Code that knows nothing of opbench, as a target: modules of proxies, and functions with examples."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.params import resolving
from opbench.targets.examples import Examples, varied
from opbench.targets.resolving import resolve_targets
from opbench.targets.sources import Source

THEIRS = """
import torch
from torch import ops  # which has any attribute that it is asked for

class Proxy:
    def __init__(self, **backends):
        self.backends = backends
    def available_backends(self):
        return list(self.backends)
    def call_with_backend(self, name, *args):
        return self.backends[name](*args)

def _norm(x, weight, eps):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

rmsnorm = Proxy(pytorch=_norm, triton=_norm, no_eps=lambda x, weight, eps: _norm(x, weight, 0))
"""
MORE = "double = twice = Proxy(pytorch=lambda x: x * 2, summed=lambda x: x + x)\n"
FACTORY = "import torch\ndef vector(dtype, device, n=5): return torch.randn(n, dtype=dtype, device=device)\n"
CPU = {"device": "cpu", "dtypes": "float32"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("theirs.py").write_text(THEIRS)
    Path("several.py").write_text(THEIRS + MORE)
    Path("factories.py").write_text(FACTORY + "inputs = {'rmsnorm': 'rmsnorm', 'double': vector}")
    Path("adapter.py").write_text(FACTORY + "from several import *\ninputs = {'double': vector}")
    Path("lone.py").write_text(THEIRS + FACTORY + "inputs = vector")
    importlib.invalidate_caches()
    yield
    for name in ("theirs", "several"):
        sys.modules.pop(name, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="`triton` then needs GPU tensors")
def test_a_proxy_borrows_its_namesakes_inputs_and_is_judged_by_its_own_reference():
    report = opbench.check("theirs.py", only=["base", "values.tiny"], **CPU)
    assert set(report.failures.backend) == {"no_eps"}
    assert set(report.frame.variant) == {"float32_weight=False", "float32_weight=True"}
    assert set(report.frame.query("backend == 'triton'")["mode"]) == {"native"}
    assert report.failures.reason.iloc[0].startswith("x scaled")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("theirs", ["rmsnorm"]),
        ("lone", ["rmsnorm"]),
        ("lone:rmsnorm", ["Proxy"]),
        ("several:rmsnorm", ["rmsnorm"]),
        ("several.py:double:inputs=rope", ["double"]),
        ("several:inputs=factories.py", ["rmsnorm", "double"]),
        ("several.py:inputs=factories.py", ["rmsnorm", "double"]),
        ("adapter.py", ["double"]),
    ],
)
def test_each_way_to_name_proxies_loads_again_from_a_params_file(source, names, tmp_path):
    Path("params").mkdir()
    Path("params/a.yaml").write_text(f"ops: ['{Source.parse(source).moved(lambda path: '..' / path)}']")
    targets = resolving.load("params/a.yaml").targets
    assert [target.name for target in targets] == names
    assert resolve_targets([target.source for target in targets], base=tmp_path / "params") == targets


def test_a_module_object_with_a_mapping_of_inputs():
    several = importlib.import_module("several")
    inputs = {"double": torch.ones(3), "rmsnorm": opbench.ops.rmsnorm}
    frame = opbench.check(several, inputs=inputs, only="base", **CPU).frame
    assert set(frame.query("status == 'ok'").op) == {"double", "rmsnorm"}


def test_what_a_lender_declares_follows_the_position_of_each_argument():
    (target,) = resolve_targets(lambda a, b, c, s, flag: a, torch.sin, inputs="rope")
    lender = opbench.ops.rope.spec
    assert set(lender.pinned + lender.constants) == {"cos", "sin"}
    assert set(target.proxy.spec.pinned + target.proxy.spec.constants) == {"c", "s"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("several.py", "no input factory for double"),
        ("several.py:duoble", "did you mean 'double'"),
        ("theirs.py:inputs=rms", "did you mean 'rmsnorm'"),
        ("theirs.py:input=rope", "did you mean 'inputs'"),
        ("theirs.py:inputs=nowhere.py", "no such file"),
        ("theirs.py:inputs=several.py", "does not define `inputs`"),
        ("theirs.py:inputs=factories.py", "unknown proxy in .* 'double'"),
        ("theirs.py:inputs=", "one value"),
        ("factories", "holds no op"),
    ],
)
def test_mistakes(source, words):
    with pytest.raises(UsageError, match=words):
        resolve_targets(source)


words = st.sampled_from(["a", "py", "inputs", "Two_2", "package.module"])
files = st.builds("{}/a b:c/{}.py".format, words, words)


@given(
    files | words,
    words | st.just(""),
    st.fixed_dictionaries({}, optional={"inputs": files | words, "problem": files}),
)
def test_a_source_survives_being_written(place, op, options):
    source = Source(place, op, options)
    assert Source.parse(str(source)) == source
    assert Source.parse(f"{Source(place, '', options)}:name") == Source(place, "name", options)


def scale(x, weight):
    return x * weight


def test_examples_get_every_probe_but_those_of_shapes():
    x, weight = torch.randn(6, 8), torch.randn(8)
    before = x.clone()
    report = opbench.check(scale, lambda x, w: w * x, inputs=(x, weight), probes="quick")
    with_factory = opbench.check(
        scale, scale, inputs=lambda dtype, device, n=6: (x[:n], weight), probes="quick", **CPU
    )
    assert report.ok
    assert set(report.frame.probe) == {
        name for name in with_factory.frame.probe if not name.startswith("shape")
    }
    assert (set(report.frame["dtype"]), torch.equal(x, before)) == ({"float32"}, True)


def test_examples_are_run_as_they_are():
    x = torch.arange(12.0).view(3, 4).t()

    def wrong_on_this_alone(given):
        return given + (torch.equal(given, x) and given.stride() == x.stride())

    report = opbench.check(torch.clone, wrong_on_this_alone, inputs=x, only="base")
    assert list(report.failures.backend) == ["candidate"]


def test_a_remembered_answer_shows_with_examples():
    answers = {}

    def remembering(x):
        return answers.setdefault(x.shape, x.softmax(-1)).clone()

    pair, options = (lambda x: x.softmax(-1), remembering), {"inputs": (torch.randn(4, 8),)}
    report = opbench.check(*pair, only=["base", "contract.stale"], backward=False, **options)
    assert list(report.failures.probe) == ["contract.stale"]
    frame = opbench.bench(*pair, budget=0.01, **options).frame.set_index("backend")
    assert frame.status.to_dict() == {"candidate": "wrong", "pytorch": "ok"}
    assert "repeats its last result" in frame.reason["candidate"]


def test_examples_take_no_shapes_and_keep_their_other_dtypes():
    x, weight, index = torch.ones(2, dtype=torch.bfloat16), torch.ones(2), torch.arange(2)
    made = Examples((x, weight, index, 0.5))(torch.float16, "cpu")
    assert [getattr(each, "dtype", each) for each in made] == [torch.float16, torch.float32, torch.int64, 0.5]
    with pytest.raises(UsageError, match="no dimensions"):
        opbench.bench(scale, scale, inputs=(x, weight), shapes={"rows": 2})
    with pytest.raises(UsageError, match="inputs must be"):
        opbench.check(scale, scale, inputs=3)


@given(
    st.lists(st.floats(-1e4, 1e4, width=32) | st.just(-torch.inf), min_size=2, max_size=20), st.integers(0, 1)
)
def test_varied_examples_keep_layout_order_and_signs(values, start):
    memory = torch.tensor(values).sort().values
    args = (memory[start::2], memory.expand(3, -1), memory)
    view, expanded, pinned = varied(Examples(args)(torch.float32, "cpu"), pinned=[2])
    assert (view.stride(), view.storage_offset(), expanded.stride()) == ((2,), start, (0, 1))
    assert torch.equal(view, expanded[0, start::2])
    assert torch.equal(view, view.sort().values)
    assert torch.equal(view.isinf(), args[0].isinf())
    assert not (view * args[0] < 0).any()
    assert torch.equal(pinned, memory)
