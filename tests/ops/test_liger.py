"""Liger-Kernel as a backend: its own Triton kernels, emulated, behind our ops."""

import importlib.util
import re
import sys
from inspect import Parameter, Signature, signature
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from builtin import ALL_OPS, each_of
from torch.utils._pytree import tree_leaves

from opbench import ops
from opbench.executors import Unavailable
from opbench.jit import emulate
from opbench.targets.arguments import with_gradients

WITH_LIGER = [op for op in ALL_OPS if "liger" in op.backends]
needs_liger = pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")


@needs_liger
@each_of(WITH_LIGER)
def test_it_agrees_with_the_reference_and_overwrites_nothing(op):
    torch.manual_seed(0)
    args = with_gradients(op, op.spec.inputs(torch.float32, "cpu"))
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    upstream = [torch.randn_like(result) for result in tree_leaves(op(*args))]
    before = [tensor.clone() for tensor in (*tensors, *upstream)]

    def both_passes(backend):
        results = tree_leaves(op.backends[backend].loader()(*args))
        return results, torch.autograd.grad(results, [t for t in tensors if t.requires_grad], upstream)

    assert op.backends["liger"].declines(args, {}) is None
    with emulate() as emulation:
        actual = both_passes("liger")
    assert emulation.launches
    assert all(map(torch.equal, before, (*tensors, *upstream)))
    torch.testing.assert_close(actual, both_passes("pytorch"), rtol=1e-5, atol=1e-5)


@needs_liger
def test_a_second_backward_through_its_swiglu_is_refused():
    gate, up = with_gradients(ops.silu_and_mul, ops.silu_and_mul.spec.inputs(torch.float32, "cpu"))
    with emulate():
        loss = ops.silu_and_mul.backends["liger"].loader()(gate, up).sum()
        torch.autograd.grad(loss, gate, retain_graph=True)
        with pytest.raises(RuntimeError, match="only once"):
            torch.autograd.grad(loss, gate)


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        (ops.rope, {"interleave": True}, "interleave"),
        (ops.m_rope, {"head_dim": 7}, "whole heads"),
        (ops.rmsnorm, {"rows": 0}, "empty"),
        (ops.layernorm, {"rows": 1, "cols": 65537}, "at most 65536"),
    ],
)
def test_what_it_cannot_do_is_declined(op, options, reason):
    assert reason in op.backends["liger"].declines(op.spec.inputs(torch.float32, "cpu", **options), {})
    assert not op.backends["liger"].automatic


def test_without_the_package_the_reason_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    with pytest.raises(ImportError, match="pip install liger-kernel"):
        ops.rmsnorm.backends["liger"].loader()


@needs_liger
@each_of(WITH_LIGER)
@pytest.mark.parametrize("change", ["absent", "reordered", "one more"])
def test_a_release_whose_function_cannot_be_called_is_unavailable(op, change, monkeypatch):
    liger = importlib.import_module("liger_kernel.ops")
    for name in [name for name in vars(liger) if re.fullmatch(r"Liger\w+Function", name)]:
        if change == "absent":
            monkeypatch.delattr(liger, name)
        elif forward := getattr(getattr(liger, name), "forward", None):
            context, *own = (
                Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in signature(forward).parameters
            )
            own = own[::-1] if change == "reordered" else [*own, Parameter("new", Parameter.KEYWORD_ONLY)]
            other = Mock(__signature__=Signature([context, *own]))
            monkeypatch.setattr(liger, name, SimpleNamespace(forward=other))
    with pytest.raises(Unavailable, match="has no ops" if change == "absent" else "the adapter passes"):
        op.backends["liger"].loader()
