"""The references against independent statements of the same mathematics."""

import pytest
import torch
from builtin import MEMORY_BOUND_OPS, ROW_OPS, each_of

from opbench import ops

F64 = torch.float64


def test_rmsnorm_is_torchs():
    x, weight, eps = ops.rmsnorm.spec.inputs(F64, "cpu")
    expected = torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
    torch.testing.assert_close(ops.rmsnorm(x, weight), expected, rtol=1e-14, atol=0)


def test_add_rmsnorm_normalises_the_rounded_sum():
    residual, x, weight, _ = ops.add_rmsnorm.spec.inputs(torch.bfloat16, "cpu")
    for backend in ("pytorch", "cpp"):
        total, normed = ops.add_rmsnorm.call_with_backend(backend, residual, x, weight)
        assert torch.equal(total, residual + x)
        assert torch.equal(normed, ops.rmsnorm.call_with_backend(backend, residual + x, weight))


def test_silu_and_mul_takes_the_gate_from_the_first_half():
    gate, up = ops.silu_and_mul.spec.inputs(F64, "cpu")
    expected = gate * gate.sigmoid() * up
    torch.testing.assert_close(ops.silu_and_mul(gate, up), expected, rtol=1e-14, atol=0)
    torch.testing.assert_close(ops.silu_and_mul(torch.cat((gate, up), -1)), expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    ("interleave", "real", "imaginary"), [(False, [0, 1], [2, 3]), (True, [0, 2], [1, 3])]
)
def test_rope_multiplies_complex_numbers(interleave, real, imaginary):
    q, k, theta = (
        torch.randn(5, 3, 7, dtype=F64),
        torch.randn(5, 1, 7, dtype=F64),
        torch.randn(5, 2, dtype=F64),
    )
    for x, result in zip((q, k), ops.rope(q, k, theta.cos(), theta.sin(), interleave), strict=True):
        rotated = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * theta)[:, None]
        torch.testing.assert_close(torch.complex(result[..., real], result[..., imaginary]), rotated)
        assert torch.equal(result[..., 4:], x[..., 4:])


def test_layernorm_is_torchs():
    x, weight, bias, _ = ops.layernorm.spec.inputs(F64, "cpu")
    for given in (bias, None):
        expected = torch.nn.functional.layer_norm(x, weight.shape, weight, given)
        torch.testing.assert_close(ops.layernorm(x, weight, given), expected, rtol=0, atol=1e-13)


@each_of(MEMORY_BOUND_OPS)
def test_factories_and_cost_models(op):
    args = op.spec.inputs(torch.bfloat16, "cpu")
    results = op.call_with_backend("pytorch", *args)
    tensors = [
        t for t in (*args, *(results if isinstance(results, tuple) else [results])) if torch.is_tensor(t)
    ]
    # Two axes' angles of three, and the one row whose label is ignored.
    unread = (
        4 * args[2].nbytes // 3 if op is ops.m_rope else args[0][0].nbytes if op is ops.cross_entropy else 0
    )
    assert op.spec.bytes_moved(*args) == sum(tensor.nbytes for tensor in tensors) - unread
    assert op.spec.flops(*args) >= (args[0].numel() if op in ROW_OPS else 0)
    for dimension in op.spec.dimensions:
        with pytest.raises(ValueError, match=dimension):
            op.spec.inputs(torch.float32, "cpu", **{dimension: -1})
    with pytest.raises(ValueError, match="int8"):
        op.spec.inputs(torch.int8, "cpu")
