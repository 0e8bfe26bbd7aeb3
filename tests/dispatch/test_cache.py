"""A cached choice must never differ from a fresh choice."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import opbench
from opbench import executors, ops
from opbench.dispatch import cache

TENSORS = [
    torch.ones(2, 2),
    torch.ones(2, 2).t(),
    torch.ones(2, 2).half(),
    torch.ones(4),
    torch.ones(2, 2, requires_grad=True),
    torch.nn.Parameter(torch.ones(2, 2), requires_grad=False),
    torch.ones(2, 2)._neg_view(),
    torch.ones(2, 2).to_sparse(),
]
OTHERS = [None, 1, 1.0, True, 2, "1", [1], (1,), torch.tensor(1), {"a": 1}]


def describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    strides = None if value.is_sparse else value.stride()
    return type(value), value.dtype, value.shape, strides, value.requires_grad, value.is_neg()


calls = st.tuples(
    st.sampled_from(range(len(TENSORS))),
    st.sampled_from(range(len(TENSORS) + len(OTHERS))),
    st.sampled_from([None, "y", "z"]),
    st.booleans(),
)


@given(st.lists(calls, min_size=8, max_size=30), st.integers())
def test_cached_choices_agree_with_fresh_choices(sequence, salt):
    def accepts(name):
        def checker(x, y=None, z=None):
            return hash((salt, name, torch.is_grad_enabled(), *map(describe, (x, y, z)))) % 2 == 0

        return checker

    proxy = opbench.op()(lambda x, y=None, z=None: "pytorch")
    for name in ("first", "second"):
        proxy.register(name, checker=accepts(name), static_checker=True)(lambda *_, name=name, **__: name)
    for first, second, keyword, grad in sequence * 2:
        other = [*TENSORS, *OTHERS][second]
        args, kwargs = ((TENSORS[first],), {keyword: other}) if keyword else ((TENSORS[first], other), {})
        with torch.set_grad_enabled(grad):
            assert proxy(*args, **kwargs) == proxy.explain(*args, **kwargs).chosen


@pytest.mark.parametrize("static", [False, True])
def test_only_a_static_checkers_answer_is_remembered(static):
    asked, proxy = [], opbench.op()(lambda x: "pytorch")

    @proxy.register("mine", checker=lambda x: asked.append(1) or bool(x.all()), static_checker=static)
    def _(x):
        return "mine"

    assert [proxy(torch.ones(2)) for _ in range(3)] == ["mine"] * 3
    assert len(asked) == (1 if static else 3)
    if not static:
        assert [proxy(torch.zeros(2)), proxy(torch.ones(2))] == ["pytorch", "mine"]


def test_a_cache_is_bounded_and_belongs_to_one_proxy():
    first, second = (opbench.op()(lambda x, name=name: name) for name in "ab")
    assert [(first(torch.ones(n)), second(torch.ones(n))) for n in range(50)] == [("a", "b")] * 50
    assert [len(kept) for kept in first._cache.values()] == [cache.KEPT]
    assert not opbench.OpsProxy._cache


def test_a_change_made_during_a_choice_is_not_lost():
    proxy, x = opbench.op()(lambda x: "pytorch"), torch.ones(1)

    def switch_off(x):
        with contextlib.suppress(ValueError):
            executors.defaults.remove("fleeting")
        return True

    proxy.register("fleeting", checker=switch_off, static_checker=True)(lambda x: "fleeting")
    assert [proxy(x), proxy(x)] == ["fleeting", "pytorch"]


def test_a_cached_choice_is_not_taken_under_a_tracer():
    x, weight = torch.ones(2, 8), torch.ones(8)
    ops.rmsnorm(x, weight)
    assert "opbench.rmsnorm" in make_fx(lambda: ops.rmsnorm(x, weight))().code
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert ops.rmsnorm(x, weight).fake_mode is mode


def test_freed_storage_does_not_reach_a_kernel_by_a_cached_choice():
    x, weight = torch.ones(2, 8), torch.ones(8)
    ops.rmsnorm(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory behind it"):
        ops.rmsnorm(x, weight)
