"""Keyword arguments, and factories that are borrowed by parameter name."""

import functools
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opbench
from opbench.errors import UsageError
from opbench.targets.cases import Case
from opbench.targets.resolving import resolve_targets

X, BIAS = torch.arange(6.0).view(2, 3), torch.ones(3)
BASE = {"only": "base", "dtypes": "float32", "device": "cpu", "isolate": False}


def keyword_only(x, *, scale=1.0, bias=None):
    return x * scale + (0 if bias is None else bias)


def optional(x, scale=1.0, mask=None, bias=None):
    return keyword_only(x if mask is None else x * mask, scale=scale, bias=bias)


def open_ended(x, **options):
    return keyword_only(x, **options)


def without_bias(x, *, bias=None, scale=1.0):
    return x * scale


def renamed(values, *, bias=None, scale=1.0):
    return keyword_only(values, scale=scale, bias=bias)


SPELLINGS = {
    "dict": {"bias": BIAS, "x": X, "scale": 2.0},
    "pair": ((X,), {"scale": 2.0, "bias": BIAS}),
    "last": (X, {"scale": 2.0, "bias": BIAS}),
}


@pytest.mark.parametrize("from_factory", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("reference", [keyword_only, optional, open_ended])
def test_every_spelling_reaches_both_functions(reference, spelling, from_factory):
    inputs = (lambda dtype, device: SPELLINGS[spelling]) if from_factory else SPELLINGS[spelling]
    assert opbench.check(reference, renamed, inputs=inputs, **BASE).ok
    failures = opbench.check(reference, without_bias, inputs=inputs, **BASE).failures
    assert failures[["backend", "kind"]].values.tolist() == [["candidate", "value"]]


@pytest.mark.parametrize(
    ("function", "made"),
    [
        (lambda batch: batch["x"] * 2, {"x": X}),
        (lambda x: x["x"] * x["y"], {"x": X, "y": X}),
        (lambda x, options: x * options["x"], (X, {"x": 2.0})),
        (lambda x, options=None, scale=1: x * options["scale"], (X, {"scale": 2.0})),
    ],
)
def test_a_dict_that_is_an_argument_stays_one(function, made):
    assert opbench.check(function, functools.partial(function), inputs=lambda dtype, device: made, **BASE).ok


def test_a_misspelt_keyword_gets_the_documented_spelling():
    with pytest.raises(UsageError, match=r"one dict of all the arguments.*'scael'"):
        opbench.check(keyword_only, renamed, inputs={"x": X, "scael": 2.0}, **BASE)
    report = opbench.check(keyword_only, renamed, inputs=lambda dtype, device: {"x": X, "scael": 2.0}, **BASE)
    assert not report.ok
    assert "one dict of all the arguments" in report.frame.reason[0]


def test_a_keyword_only_default_is_probed():
    def ignores_scale(x, *, scale=1.0, bias=None):
        return keyword_only(x, bias=bias)

    options = BASE | {"only": ["base", "argument.scalar"], "strict": True}
    failures = opbench.check(keyword_only, ignores_scale, inputs=(X,), **options).failures
    assert list(failures.probe) == ["argument.scalar"]


def test_a_registered_op_declares_and_times_by_keyword():
    @opbench.op(
        inputs=lambda dtype, device, n=4: {"x": torch.randn(n), "total": torch.zeros(n), "by": torch.rand(n)},
        dtypes=[torch.float32],
        constants=["by", "total"],
        mutates="total",
        flops=lambda x, *, total, by: 2 * by.numel(),
    )
    def accumulate(x, *, total, by):
        total.add_(x.detach() * by)
        return x * by

    accumulate.register("cut", checker=lambda x, *, total, by: len(by) == 4)(
        lambda x, *, total, by: accumulate.call_with_backend("pytorch", x, total=total, by=by.detach())
    )
    accumulate.register("forgets")(lambda x, *, total, by: x * by)
    failures = opbench.check(accumulate, **BASE).failures
    assert list(failures.backend) == ["forgets"]
    assert failures.reason.iloc[0].startswith("total after the call")
    frame = opbench.bench(accumulate, device="cpu", budget=0.01).frame.set_index("backend")
    assert frame.status.to_dict() == {"cut": "ok", "forgets": "wrong", "pytorch": "ok"}
    assert frame.flops["cut"] == 8


def test_a_batch_rule_keeps_its_keyword_only_parameter():
    @opbench.op(inputs=lambda dtype, device: {"x": torch.randn(3), "scale": 3.0}, dtypes=[torch.float32])
    def scaled(x: torch.Tensor, *, scale: float = 2.0) -> torch.Tensor:
        return x * scale

    scaled.register_batch_rule(lambda info, in_dims, x, *, scale: (scaled(x, scale=scale), *in_dims))
    report = opbench.check(scaled, **BASE | {"only": "vmap.in_dims"})
    assert list(report.frame.status) == ["ok"], report


def borrowed_call(parameters, lender):
    """What a function with these parameters is given."""
    function = eval(f"lambda {parameters}: locals()")
    proxy = resolve_targets(function, function, inputs=lender)[0].load()
    args = Case(proxy.name, "float32", "cpu", {}, {}).make_inputs(proxy, 0)
    return proxy._pytorch_fallback(*args)


WINDOW = inspect.signature(opbench.ops.get_window_index._pytorch_fallback).parameters


@given(st.permutations(list(WINDOW)), st.booleans())
def test_a_borrowed_factory_follows_the_names_in_any_order(names, has_more):
    found = borrowed_call(", ".join(names) + ", unit=1" * has_more, "get_window_index")
    usual = borrowed_call(", ".join(WINDOW), "get_window_index")
    assert all(torch.equal(torch.as_tensor(found[name]), torch.as_tensor(usual[name])) for name in WINDOW)
    assert found.get("unit", 1) == 1


def test_other_names_go_by_position_or_by_abbreviation():
    assert [type(value) for value in borrowed_call("a, w, e", "rmsnorm").values()][1:] == [
        torch.Tensor,
        float,
    ]
    assert borrowed_call("w, hidden, eps", "rmsnorm")["w"].ndim == 1
    assert borrowed_call("weight, hidden, eps", "rmsnorm")["weight"].ndim == 1
    found = borrowed_call("grid, win, merge, patch", "get_window_index")
    assert found["merge"] < found["patch"] < found["win"]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("grid_thw, window_size, a, b", "nothing stands for 'a'"),
        ("grid_thw, spatial_merge_size, window_size, patch_size, unit", "nothing stands for 'unit'"),
    ],
)
def test_a_factory_that_cannot_be_bound_is_refused(parameters, words):
    with pytest.raises(
        UsageError, match=f"cannot borrow get_window_index's inputs.*{words}.*inputs of its own"
    ):
        borrowed_call(parameters, "get_window_index")


def test_a_candidate_may_order_an_ops_arguments_differently():
    op = opbench.ops.get_window_index

    def candidate(grid_thw, window_size, spatial_merge_size, patch_size, unit=1):
        return op.call_with_backend("pytorch", grid_thw, spatial_merge_size, window_size, patch_size)

    assert opbench.check(op, candidate, **BASE | {"dtypes": None}).ok
