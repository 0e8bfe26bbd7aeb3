"""Faulty batch rules, and backends that fail only on a batch."""

import pytest
import torch

import opbench


def inputs(dtype, device, rows=5, cols=5):
    return torch.randn(rows, cols, dtype=dtype, device=device), torch.randn(cols, dtype=dtype, device=device)


def first(tensor, dim, size):
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def sound(op, size, in_dims, x, weight):
    x, weight = first(x, in_dims[0], size), first(weight, in_dims[1], size)
    return op(x, weight.reshape(size, *[1] * (x.ndim - weight.ndim), *weight.shape[1:])), 0


def transposes_for_movedim(op, size, in_dims, x, weight):
    x = x if in_dims[0] is None else x.transpose(in_dims[0], 0)
    return sound(op, size, (in_dims[0] and 0, in_dims[1]), x, weight)


def uses_the_first_weight(op, size, in_dims, x, weight):
    return op(first(x, in_dims[0], size), first(weight, in_dims[1], size)[0]), 0


def assumes_plain_samples(op, size, in_dims, x, weight):
    x, weight = first(x, in_dims[0], size), first(weight, in_dims[1], size)
    return op(x, weight[:, None]) if x.ndim == 3 else op(x.flip(0), weight[:, None]), 0


def detaches(op, size, in_dims, x, weight):
    return sound(op, size, in_dims, x, weight.detach())


def check(rule, kernel=lambda x, weight: x.cumsum(-1) * weight, **options):
    op = opbench.op(inputs=inputs, name="scaled_sums")(lambda x, weight: x.cumsum(-1) * weight)
    op.register("kernel")(kernel)
    if rule:
        op.register_batch_rule(lambda info, in_dims, x, weight: rule(op, info.batch_size, in_dims, x, weight))
    return opbench.check(op, **{"only": "vmap", "dtypes": "float32", "isolate": False} | options)


@pytest.mark.parametrize("level", ["quick", "full"])
def test_a_sound_rule_passes(level):
    frame = check(sound, probes=level, dtypes=["float32", "bfloat16"]).frame
    assert set(zip(frame["status"], frame["reason"], strict=True)) == {("ok", "")}
    assert set(frame["probe"]) == {"vmap.in_dims", "vmap.nested"}


@pytest.mark.parametrize(
    ("rule", "probes", "words"),
    [
        (transposes_for_movedim, {"vmap.in_dims"}, "x (in_dim 2)"),
        (uses_the_first_weight, {"vmap.in_dims", "vmap.nested"}, "weight (in_dim 0)"),
        (assumes_plain_samples, {"vmap.nested"}, "inside a vmap"),
        (detaches, {"vmap.in_dims", "vmap.nested"}, "gradient of weight"),
    ],
)
def test_a_faulty_rule_is_found_even_with_the_reference(rule, probes, words):
    failures = check(rule, probes="quick", backends="pytorch").failures
    assert set(failures["probe"]) == probes
    assert words in failures["reason"].iloc[0]


def test_the_backend_under_test_serves_the_batch():
    failures = check(sound, lambda x, weight: x.cumsum(1) * weight).failures
    assert set(failures["backend"]) == {"kernel"}


def test_an_in_place_op():
    @opbench.op(inputs=inputs, mutates="x")
    def shift_(x, weight):
        x.add_(weight)

    @shift_.register_batch_rule
    def _(info, in_dims, x, weight):
        return sound(shift_, info.batch_size, in_dims, x, weight)[0], None

    assert set(opbench.check(shift_, only="vmap", dtypes="float32", isolate=False).frame["status"]) == {"ok"}


def test_an_op_without_a_rule_has_no_such_rows():
    assert not check(None, only=["base", "vmap"]).frame["probe"].str.startswith("vmap").any()
