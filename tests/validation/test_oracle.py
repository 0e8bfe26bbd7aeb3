"""The oracle of a reference that names a half dtype, or is given one."""

import itertools

import pytest
import torch

import opbench
from opbench import ops
from opbench.targets.arguments import Arguments
from opbench.validation.oracle import Oracle

HALF = torch.bfloat16


def inputs(dtype, device, rows=128, cols=32):
    return torch.randn(rows, cols, dtype=dtype, device=device), HALF


def into_a_buffer(x, out_dtype):
    out = torch.empty(x.shape, dtype=out_dtype)
    out[:] = x.float().exp()
    return out


def exact(reference, x):
    return Oracle(reference, Arguments((x, HALF), ["x", "out_dtype"])).exact


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, out_dtype: x.float().exp().to(out_dtype),
        lambda x, out_dtype: x.float().exp().bfloat16(),
        lambda x, out_dtype: x.float().exp().flatten().to(dtype=HALF).view(x.shape),
        into_a_buffer,
    ],
    ids=["argument", "method", "view", "buffer"],
)
def test_the_last_rounding_is_left_out(reference):
    x = torch.randn(4, 8).to(HALF)
    assert torch.equal(exact(reference, x)["output"], x.double().exp())


def test_a_rounding_that_later_steps_depend_on_stays():
    def split(x, out_dtype):
        high = x.to(out_dtype)
        return high, (x - high).to(out_dtype)

    x = torch.randn(4, 8)
    high, low = exact(split, x).values()
    assert torch.equal(high, x.to(HALF)) and torch.equal(low, x.double() - high)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_truncation_to_a_given_dtype_is_caught_as_bias(dtype, tmp_path):
    def reference(x, out_dtype):
        return x.float().exp().to(out_dtype)

    def truncating(x, out_dtype):
        return (x.float().exp().view(torch.int32) & -65536).view(torch.float32).to(out_dtype)

    options = {"inputs": inputs, "dtypes": dtype, "only": "base", "device": "cpu", "isolate": False}
    assert opbench.check(reference, lambda *args: reference(*args), **options).ok
    report = opbench.check(reference, truncating, backward=False, artifacts=tmp_path, **options)
    assert report.failures.kind.tolist() == ["bias"]


@pytest.mark.parametrize("op", [ops.scaled_mm, ops.quant_matmul], ids=lambda op: op.name)
def test_the_quantised_matmuls_have_a_float64_oracle(op):
    for values in itertools.product(*op.spec.variants.values()):
        args = op.spec.inputs(HALF, "cpu", **dict(zip(op.spec.variants, values, strict=True)))
        result = Oracle(op._pytorch_fallback, Arguments.of(op, args)).exact["output"]
        assert result.dtype == torch.float64 and not torch.equal(result, result.to(HALF))
