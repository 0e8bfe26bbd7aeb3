"""State that an argument holds: in objects, lists and dicts."""

import dataclasses
import threading
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.targets.arguments import Arguments

QUICK = {"dtypes": "float32", "device": "cpu", "isolate": False}
SOME = ["base", "contract.repeat", "contract.stale"]


class Plain:
    def __init__(self, k, seen=0):
        self.k, self.seen, self.lock, self.itself = k, seen, threading.Lock(), self


class Slotted:
    __slots__ = ("k", "seen", "unset")

    def __init__(self, k, seen=0):
        self.k, self.seen = k, seen


@dataclasses.dataclass
class Data:
    k: torch.Tensor
    seen: int = 0


class Keyed(OrderedDict):
    def __init__(self, k, seen=0):
        super().__init__(k=k, seen=seen)

    __getattr__, __setattr__ = OrderedDict.get, OrderedDict.__setitem__


KINDS = [Plain, Slotted, Data, Keyed, lambda k, seen=0: SimpleNamespace(k=k, seen=seen)]


def factory(kind):
    return lambda dtype, device, past=3: (
        torch.randn(1, 4, dtype=dtype),
        kind(torch.randn(past, 4, dtype=dtype)),
    )


def append(k, cache):
    cache.k, cache.seen = torch.cat([cache.k, k]), cache.seen + 1
    return cache.k.sum(0)


def forgets(k, cache):
    cache.seen += 1
    return torch.cat([cache.k, k]).sum(0)


def miscounts(k, cache):
    cache.k = torch.cat([cache.k, k])
    return cache.k.sum(0)


def prepends(k, cache):
    cache.k, cache.seen = torch.cat([k, cache.k]), cache.seen + 1
    return cache.k.sum(0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_call_gets_its_own_object(kind):
    report = opbench.check(append, partial(append), inputs=factory(kind), only=SOME, **QUICK)
    assert report.ok, report
    assert set(report.frame.oracle) == {"float64"}


@pytest.mark.parametrize(("candidate", "name"), [(forgets, "k"), (miscounts, "seen"), (prepends, "k")])
def test_the_state_after_the_call_is_judged(candidate, name):
    failures = opbench.check(append, candidate, inputs=factory(Slotted), only="base", **QUICK).failures
    assert failures.reason.iloc[0].startswith(f"cache.{name} after the call")


def test_state_that_the_reference_leaves_alone_must_stay_but_a_backend_may_add_its_own():
    def read(k, cache):
        return cache.k + k

    def counts(k, cache):
        cache.seen += 1
        return cache.k + k

    def keeps_scratch(k, cache):
        cache.scratch, cache.k = k * 2, cache.k.clone()
        return cache.k + k

    assert opbench.check(read, keeps_scratch, inputs=factory(Plain), only="base", **QUICK).ok
    failures = opbench.check(read, counts, inputs=factory(Plain), only="base", **QUICK).failures
    assert "changes cache.seen" in failures.reason.iloc[0]


def test_a_list_that_grows_and_an_object_that_is_returned():
    def remember(x, past):
        past.append(x * 2)
        return Data(sum(past))

    def returns(x, past):
        return Plain(x + 1), x * 2

    example = (torch.randn(3), [torch.randn(3)])
    failures = opbench.check(
        remember, lambda x, p: Data(p[0] + x * 2), inputs=example, only="base", **QUICK
    ).failures
    assert failures.reason.iloc[0].startswith("past[1] after the call")
    assert opbench.check(returns, partial(returns), inputs=example, only="base", **QUICK).ok
    assert len(example[1]) == 1


def test_tensors_in_an_object_are_probed_and_saved(tmp_path):
    def assumes_dense(k, cache):
        return cache.k.as_strided(cache.k.shape, (4, 1)) + k

    options = QUICK | {"only": "layout.transposed", "artifacts": tmp_path}
    failures = opbench.check(
        lambda k, cache: cache.k + k, assumes_dense, inputs=factory(Data), **options
    ).failures
    assert failures.reason.iloc[0].startswith("cache.k transposed")
    assert not torch.load(failures.artifact.iloc[0])["args"][1]["k"].is_contiguous()


@pytest.mark.parametrize("direction", ["forward", "forward+backward"])
def test_every_timed_call_finds_the_state_as_it_was(direction):
    def insists(k, cache):
        assert cache.seen == 0
        return append(k, cache)

    op = opbench.op(inputs=factory(Plain), dtypes=[torch.float32])(append)
    op.register("insists")(insists)
    op.register("miscounts")(miscounts)
    frame = opbench.bench(op, device="cpu", budget=0.01, directions=direction).frame.set_index("backend")
    assert frame.status.to_dict() == {"insists": "ok", "miscounts": "wrong", "pytorch": "ok"}, frame.reason


class Handle:
    def __del__(self):
        pass


class Mode:
    pass


FAST = Mode()


def test_what_cannot_be_copied_is_shared():
    args = (Handle(), FAST, threading.Event(), torch.Generator(), len)
    assert all(a is b for a, b in zip(Arguments(args, ()).copy().args, args, strict=True))


trees = st.recursive(
    st.integers(0, 3) | st.integers(0, 3).map(torch.ones),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from("ab"), inner)
        | st.builds(lambda kind, k, seen: kind(k, seen), st.sampled_from(KINDS), inner, inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_replacing_puts_each_tensor_at_its_name(tree):
    arguments = Arguments([tree], ["state"])
    numbered = {name: torch.tensor(index) for index, name in enumerate(arguments.tensors)}
    replaced = arguments.replace(numbered)
    assert Arguments(replaced.args, ["state"]).tensors == numbered
    assert replaced.reassigned() == arguments.reassigned() == []


@pytest.mark.slow
@pytest.mark.parametrize("past", [0, 3])
def test_a_cache_of_transformers(past):
    transformers = pytest.importorskip("transformers")

    def inputs(dtype, device, dim=4):
        cache = transformers.DynamicCache()
        if past:
            cache.update(*torch.randn(2, 1, 2, past, dim, dtype=dtype), 0)
        return *torch.randn(3, 1, 2, 1, dim, dtype=dtype), cache

    def attend(q, k, v, cache):
        return torch.nn.functional.scaled_dot_product_attention(q, *cache.update(k, v, 0))

    def stores_keys_twice(q, k, v, cache):
        out = attend(q, k, v, cache)
        cache.layers[0].values = cache.layers[0].keys
        return out

    report = opbench.check(attend, partial(attend), inputs=inputs, probes="quick", **QUICK)
    assert report.ok, report
    failures = opbench.check(attend, stores_keys_twice, inputs=inputs, only="base", **QUICK).failures
    assert failures.reason.iloc[0].startswith("cache.layers[0].values after the call")
