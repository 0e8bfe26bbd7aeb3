"""PyTorch's own functions as the backend `torch_native`."""

import subprocess
import sys

import pytest
import torch
from builtin import ALL_OPS
from torch.nn import functional

import opbench
from opbench import ops

WITH_NATIVE = [op for op in ALL_OPS if "torch_native" in op.backends]
each_op = pytest.mark.parametrize("op", WITH_NATIVE, ids=lambda op: op.name)


def test_the_ops_for_which_pytorch_has_a_function_have_it():
    assert {op.name for op in WITH_NATIVE} >= {
        *("rmsnorm", "add_rmsnorm", "layernorm", "silu_and_mul", "cross_entropy", "sdpa", "fused_matmul"),
        *("conv2d", "conv2d_input_grad", "conv2d_filter_grad", "fused_conv2d", "graph_conv2d", "scaled_mm"),
    }


@each_op
def test_it_is_right_in_every_variant_and_serves_only_on_request(op):
    report = opbench.check(
        op, backends="torch_native", dtypes="bf16", device="cpu", only="base", isolate=False
    )
    assert set(report.frame["status"]) == {"ok"}, report
    assert not report.frame["deviation"].any()
    answers = op.explain(*op.spec.inputs(torch.bfloat16, "cpu"))
    assert answers["torch_native"] == "serves calls only when pinned or tuned"


@each_op
def test_it_keeps_the_dtype_under_autocast(op):
    args = op.spec.inputs(torch.float32, "cpu", **{"scaling": "per_tensor"} if op is ops.scaled_mm else {})
    plain = op.call_with_backend("torch_native", *args)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(op.call_with_backend("torch_native", *args), plain, rtol=0, atol=0)


def test_it_computes_in_the_inputs_dtype():
    torch.manual_seed(0)
    gate, up = ops.silu_and_mul.spec.inputs(torch.bfloat16, "cpu")
    native = ops.silu_and_mul.call_with_backend("torch_native", gate, up)
    assert torch.equal(native, functional.silu(gate) * up)
    assert not torch.equal(native, ops.silu_and_mul.call_with_backend("pytorch", gate, up))


def test_it_takes_the_arguments_that_the_factories_never_make():
    torch.manual_seed(0)
    a, b, scale_a, scale_b, dtype, bias = ops.scaled_mm.spec.inputs(torch.bfloat16, "cpu")
    query, key, value, *_ = ops.sdpa.spec.inputs(torch.float32, "cpu")
    x, weight, channels, side, *_ = ops.fused_conv2d.spec.inputs(torch.float32, "cpu")
    calls = [
        (ops.cross_entropy, torch.randn(2, 3, 5), torch.randint(5, (2, 3), dtype=torch.int32), -100, "none"),
        (ops.cross_entropy, torch.randn(5), torch.tensor(2)),
        (ops.scaled_mm, a.view(2, 8, -1), b, scale_a[0], scale_b, dtype, bias),
        (ops.sdpa, query, key, value, torch.arange(key.shape[2]) < 4),
        (ops.fused_conv2d, x, weight, channels, side[0], 1.0, 2.0, "silu", 1, 1),
    ]
    for op, *args in calls:
        actual, expected = (op.call_with_backend(name, *args) for name in ("torch_native", "pytorch"))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "reason"),
    [
        (ops.layernorm, "bf16", {"rows": 1024, "cols": 16}, "gradients of weight and bias in 16 bits"),
        (ops.sdpa, "bf16", {"heads": 1024, "kv_heads": 1, "head_dim": 4}, "a group's gradients in 16 bits"),
        (ops.sdpa, "bf16", {"seq": 16386, "head_dim": 4}, "a group's gradients in 16 bits"),
        (ops.cross_entropy, "fp16", {"rows": 32768, "classes": 16}, "can overflow"),
    ],
)
def test_timing_skips_what_pytorch_gets_wrong_on_ordinary_values(op, dtype, shape, reason):
    options = {"device": "cpu", "directions": "forward+backward", "budget": 0.01, "isolate": False}
    row = opbench.bench(op, backends="torch_native", dtypes=dtype, shapes=shape, **options).frame.iloc[0]
    assert row["status"] == "skipped" and reason in row["reason"]


def test_a_large_batchs_filter_gradient_is_right_or_declined():
    given = {"backends": "torch_native", "dtypes": "bf16", "device": "cpu", "budget": 0.01, "isolate": False}
    for op, direction in ((ops.conv2d, "forward+backward"), (ops.conv2d_filter_grad, "forward")):
        rows = opbench.bench(op, shapes={"batch": [64, 1000]}, directions=direction, **given).frame
        assert rows["status"][0] == "ok"
        assert rows["status"][1] == "ok" or "filter's gradient in 16 bits" in rows["reason"][1]


def test_mismatched_shapes_are_declined_and_not_broadcast():
    assert "differ" in ops.silu_and_mul.backends["torch_native"].declines(
        (torch.ones(2, 4), torch.ones(4)), {}
    )


def test_on_a_users_op_it_serves_only_on_request():
    op = opbench.op(name="double")(lambda x: x * 2)
    op.register("torch_native")(lambda x: x + x)
    assert op.explain(torch.ones(1)).chosen == "pytorch"
    with opbench.executors.use("torch_native"):
        assert op.explain(torch.ones(1)).chosen == "torch_native"


@pytest.mark.parametrize("first", ["import opbench.ops", pytest.param("", marks=pytest.mark.slow)])
def test_a_programs_own_executor_of_that_name_still_serves(first):
    program = f"""
{first}
import torch
from opbench import executors
own = executors.register(executors.Executor("torch_native"))
executors.defaults.add(own)
from opbench import ops
own.implement(ops.rmsnorm)(lambda x, weight, eps=1e-6: "mine")
x = torch.ones(4, 4)
print(ops.rmsnorm(x, x[0]), ops.fused_matmul.explain(x, x).chosen)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["mine", "vendor"], done.stderr
