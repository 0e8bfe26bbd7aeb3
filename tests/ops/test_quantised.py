"""The quantised ops: their references, their Triton kernels in emulation, and their validation."""

import itertools
import math
import re
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opbench
from opbench import ops, packing
from opbench.dispatch.decorator import FunctionOp
from opbench.jit import emulate
from opbench.ops.quantised.formats import FP8, SCHEMES
from opbench.validation.expected import Expected

OPS = [ops.scaled_fp8_quant, ops.scaled_mm, ops.quant_matmul]
FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ROWS = st.sampled_from([(), (0,), (1,), (2, 3), (40,), (3, 50)])
MANUAL = Path(__file__).parents[2] / "docs/quantised.md"


def by_triton(op, *args):
    pytest.importorskip("triton")
    backend = op.backends["triton"]
    assert backend.declines(args, {}) is None
    with emulate():
        return backend.loader()(*args)


def assert_triton_is_right(op, *args):
    assert Expected(op, args).fault(by_triton(op, *args)) is None


def test_fp8_quantisation_by_known_values():
    x = torch.tensor([[896.0, -34, 38, 0], [0, 0, 0, 0]])
    for run in (ops.scaled_fp8_quant, lambda *args: by_triton(ops.scaled_fp8_quant, *args)):
        codes, scale = run(x, None, True)
        assert codes.float().tolist() == [[448, -16, 20, 0], [0] * 4]  # 17 and 19 are ties
        assert scale.flatten().tolist() == [2, pytest.approx(1 / 448 / 512)]
        assert run(x)[1].tolist() == [2]
        codes, _ = run(torch.tensor([math.inf, -1e9, math.nan]), torch.tensor(1.0))
        assert codes.view(torch.uint8).tolist() == [0x7E, 0xFE, 0x7F]


def test_scaled_mm_by_known_values():
    a, b = torch.tensor([[1, 2], [3, -128]]).char(), torch.tensor([[1, 0], [1, -128]]).char()
    scales = torch.tensor([[1.0], [0.5]]), torch.tensor([[2.0, 0.25]])
    out = ops.scaled_mm(a, b, *scales, torch.float32, torch.tensor([0.0, 1]))
    assert out.tolist() == [[6, -63], [-125, 2049]]


def test_scaled_mm_agrees_with_pytorchs_own():
    a, b, scale_a, scale_b, *_ = ops.scaled_mm.spec.inputs(torch.float32, "cpu", scaling="per_tensor")
    expected = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    torch.testing.assert_close(ops.scaled_mm(a, b, scale_a, scale_b, torch.float32), expected)


@settings(max_examples=20)
@given(FLOATS, ROWS, st.sampled_from([0, 1, 70]), st.sampled_from(["per_token", "per_tensor", "static"]))
def test_triton_quantises_any_rank(dtype, rows, cols, scaling):
    x, *rest = ops.scaled_fp8_quant.spec.inputs(dtype, "cpu", math.prod(rows), cols, scaling)
    assert_triton_is_right(ops.scaled_fp8_quant, x.view(*rows, cols), *rest)


@settings(max_examples=25)
@given(FLOATS, ROWS, st.sampled_from([FP8, torch.int8]), st.booleans(), st.booleans(), st.booleans())
def test_triton_mixes_scalings_and_bias(dtype, rows, operands, per_token, per_channel, with_bias):
    torch.manual_seed(0)
    a, scale_a = packing.quantise_8bit(torch.randn(math.prod(rows), 300), operands, 1 if per_token else None)
    b, scale_b = packing.quantise_8bit(torch.randn(300, 70), operands, 0 if per_channel else None)
    scale_a = scale_a.view((*rows, 1) if per_token else (1, 1))
    bias = torch.randn(70) if with_bias else None
    assert_triton_is_right(ops.scaled_mm, a.view(*rows, 300), b, scale_a, scale_b, dtype, bias)


@settings(max_examples=25)
@given(FLOATS, ROWS, st.sampled_from(SCHEMES), st.sampled_from([32, 64, 96, -1]), st.booleans())
def test_triton_takes_every_code_and_group_size(dtype, rows, scheme, group_size, per_token):
    torch.manual_seed(0)
    packed = packing.quantise(torch.randn(192, 72).to(dtype), scheme, group_size)
    for words in (packed.qweight, *[packed.qzeros] * (packed.qzeros is not None)):
        words.view(torch.uint8).random_()
    x = torch.randn(*rows, 192).to(dtype)
    x, x_scale = ops.scaled_fp8_quant(x, per_token=per_token) if scheme == "w4a8" else (x, None)
    assert_triton_is_right(ops.quant_matmul, x, *packed, x_scale)


def test_tiles_cover_a_result_of_several_bands():
    assert_triton_is_right(ops.scaled_mm, *ops.scaled_mm.spec.inputs(torch.half, "cpu", 1200, 140, 16))


def cases(op):
    for values in itertools.product(*op.spec.variants.values()):
        yield op.spec.inputs(torch.bfloat16, "cpu", **dict(zip(op.spec.variants, values, strict=True)))


@pytest.mark.parametrize("op", OPS)
def test_bytes_are_those_of_the_arguments_and_the_result(op):
    for args in cases(op):
        result = op(*args)
        tensors = [*args[:1], *result] if op is ops.scaled_fp8_quant else [*args, result]
        assert op.spec.bytes_moved(*args) == sum(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
        if op is not ops.scaled_fp8_quant:
            assert op.spec.flops(*args) == 2 * math.prod(op.spec.dimensions.values())


@pytest.mark.parametrize("op", OPS)
def test_autocast_changes_nothing(op):
    for args in cases(op):
        with torch.autocast("cpu", torch.float16):
            result = op(*args)
        torch.testing.assert_close(result, op(*args), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_an_op_is_a_sound_operator_in_a_whole_graph(op):
    for args in cases(op):
        torch.compiler.reset()
        compiled = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*args), op(*args), atol=0, rtol=0)
        torch.library.opcheck(op.operator, args, test_utils="test_faketensor")


def test_the_reference_serves_an_input_that_needs_a_gradient():
    x, packed = torch.randn(3, 128, requires_grad=True), packing.quantise(torch.randn(128, 8), "awq")
    assert "forward-only" in ops.quant_matmul.backends["triton"].declines((x, *packed), {})
    ops.quant_matmul(x, *packed).sum().backward()
    torch.testing.assert_close(x.grad, packing.dequantise(packed).sum(1).expand(3, -1))


A, ONE = torch.ones(4, 4, dtype=torch.int8), torch.ones(1)
GPTQ, W4A8 = (packing.quantise(torch.ones(128, 8), scheme) for scheme in ("gptq", "w4a8"))


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ops.scaled_fp8_quant, (ONE, ONE, True), "cannot go with a given scale"),
        (ops.scaled_fp8_quant, (ONE, 0.5), "scale must be a tensor, not float"),
        (ops.scaled_fp8_quant, (ONE, torch.ones(2)), "scale must hold one number"),
        (ops.scaled_fp8_quant, (A,), "x must be bfloat16"),
        (ops.scaled_mm, (A, A.to(FP8), ONE, ONE), "must both be"),
        (ops.scaled_mm, (A, A[:3], ONE, ONE), r"must be \(..., k\) and \(k, n\)"),
        (ops.scaled_mm, (A, A, torch.ones(4), ONE), r"scale_a must .* shape \(4, 1\)"),
        (ops.scaled_mm, (A, A, ONE, torch.ones(4, 1)), r"scale_b must .* shape \(1, 4\)"),
        (ops.scaled_mm, (A, A, ONE, ONE, torch.int32), "out_dtype must be"),
        (ops.scaled_mm, (A, A, ONE, ONE, torch.half, ONE), r"bias must be \(4,\)"),
        (ops.quant_matmul, (torch.ones(2, 64), *GPTQ), "does not match the gptq weight"),
        (ops.quant_matmul, (torch.ones(2, 128), *GPTQ, ONE), "takes no x_scale"),
        (ops.quant_matmul, (torch.ones(2, 128), *W4A8), "w4a8 needs x in"),
        (ops.quant_matmul, (torch.ones(2, 128), GPTQ, GPTQ.scales, GPTQ.qzeros), "qweight must be a tensor"),
    ],
)
def test_kernels_decline_what_the_reference_refuses(op, args, message):
    with pytest.raises(ValueError, match=message):
        op(*args)
    for name in ("triton", "vllm"):
        assert re.search(message, op.backends[name].declines(args, {}))


def test_triton_declines_a_sum_that_could_overflow_and_a_narrow_group():
    long = torch.full((1, 2**17), -128, dtype=torch.int8)
    assert "overflow int32" in ops.scaled_mm.backends["triton"].declines((long, long.T, ONE, ONE), {})
    assert ops.scaled_mm(long, long.T, ONE, ONE, torch.float32).item() == 2**31
    args = torch.ones(1, 32), *packing.quantise(torch.ones(32, 8), "gptq", 16)
    assert "multiple of 32" in ops.quant_matmul.backends["triton"].declines(args, {})


def changed(position, change):
    return lambda args: (*args[:position], change(args[position]), *args[position + 1 :])


def reordered(order):
    return changed(1, lambda words: sum(((words >> 4 * a) & 15) << 4 * b for b, a in enumerate(order)))


def zero_points_plus(step):
    return changed(3, lambda words: sum((((words >> s) + step) & 15) << s for s in range(0, 32, 4)))


PLANTED = {
    "gptq, high nibble first": ("gptq", reordered(range(7, -1, -1))),
    "gptq in awq's order": ("gptq", reordered([0, 2, 4, 6, 1, 3, 5, 7])),
    "awq in plain order": ("awq", reordered([0, 2, 4, 6, 1, 3, 5, 7])),
    "w4a8, nibbles of a byte swapped": ("w4a8", reordered([1, 0, 3, 2, 5, 4, 7, 6])),
    "w4a8 with an offset of 8": ("w4a8", changed(1, lambda words: words ^ -0x77777778)),
    "gptq without its plus one": ("gptq", zero_points_plus(-1)),
    "awq with gptq's plus one": ("awq", zero_points_plus(1)),
    "scales by column, then group": ("gptq", changed(2, lambda s: s.reshape(s.shape[::-1]).T)),
    "the first group's scales for all": ("awq", changed(2, lambda s: s[:1].expand_as(s))),
    "the first channel's scale for all": ("w8a16", changed(2, lambda s: s[:, :1].expand_as(s))),
    "the first token's scale for all": ("w4a8", changed(6, lambda s: s[:1])),
}


def verdicts(op, kernel, **options):
    twin = FunctionOp(op._pytorch_fallback, op.spec)
    twin.register("faulty", backward=False)(kernel)
    report = opbench.check(twin, backends="faulty", dtypes="bfloat16", only="base", isolate=False, **options)
    return set(report.frame["status"])


@pytest.mark.parametrize("bug", PLANTED)
def test_planted_bugs_are_caught(bug):
    scheme, spoil = PLANTED[bug]
    found = verdicts(
        ops.quant_matmul, lambda *args: ops.quant_matmul(*spoil(args)), variants={"scheme": scheme}
    )
    assert found == {"wrong"}


def test_scales_on_the_wrong_axis_are_caught():
    def swapped(a, b, scale_a, scale_b, *rest):
        return ops.scaled_mm(a, b, scale_b.T, scale_a.T, *rest)

    def by_column(x, scale=None, per_token=False):
        codes, scale = ops.scaled_fp8_quant(x.T, scale, per_token)
        return codes.T, scale

    square = {"variants": {"scaling": "per_channel"}, "shapes": {"m": 32, "n": 32}}
    assert verdicts(ops.scaled_mm, swapped, **square) == {"wrong"}
    assert verdicts(ops.scaled_mm, lambda *args: ops.scaled_mm(*args), **square) == {"ok"}
    square = {"variants": {"scaling": "per_token"}, "shapes": {"rows": 32, "cols": 32}}
    assert verdicts(ops.scaled_fp8_quant, by_column, **square) == {"wrong"}


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.setattr("opbench.targets.vendor_kernels._added", {})
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)))
    assert "my_gemm" in set(runpy.run_path(str(script))["kernels"]["kernel"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dtypes"), list(zip(OPS, [["fp32", "fp16"], ["fp32", "fp16"], "fp32"], strict=True))
)
def test_triton_passes_in_the_other_dtypes(op, dtypes, covering_checks):
    report = opbench.check(op, backends="triton", dtypes=dtypes, probes="quick")
    assert report.ok, report
    assert set(report.frame.query("probe == 'base'")["status"]) == {"ok"}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_an_op_is_on_the_roofline(op):
    (row,) = opbench.bench(op, backends="pytorch", dtypes="bfloat16", budget=0.05).frame.itertuples()
    assert row.status == "ok"
    assert min(row.gb_per_s, row.tflop_per_s, row.ceiling_share) > 0
