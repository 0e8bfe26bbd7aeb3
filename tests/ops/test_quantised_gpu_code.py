"""The quantised Triton kernels, compiled for real cards. None runs on one."""

import re
from functools import partial

import pytest
import torch
from gpu_code import SHARED_BYTES, compile_launches, disassemble

from opbench import ops, packing
from opbench.jit import emulate
from opbench.ops.quantised import (
    formats,
    quant_matmul_triton,
    scaled_fp8_quant_op,
    scaled_fp8_quant_triton,
    scaled_mm_triton,
)
from opbench.targets.arguments import same_bits

slow = partial(pytest.param, marks=pytest.mark.slow)
ROWS = [slow(1), slow(32), slow(64), 256]  # one for each tile


def compiled(run, args, capability=90):
    """Each launch, once it is known to fit its card and to use 64-bit offsets."""
    found = []
    for kernel in compile_launches(lambda: run(*args), capability):
        (function,) = disassemble(kernel.asm["cubin"])
        assert function.spilled_bytes == 0
        assert kernel.metadata.shared + function.static_shared_bytes <= SHARED_BYTES[capability]
        offsets = re.findall(r"tt\.addptr .* : .*, (?:tensor<(?:\d+x)+)?(i\d+)", kernel.asm["ttir"])
        assert set(offsets) == {"i64"}
        found.append(function)
    assert found
    return found


def tensor_core_instructions(function):
    return set(re.findall(r"\b([HIQ]G?MMA)\b", function.sass))


@pytest.mark.covering("operands m", "scaling m", "operands scaling")
@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("scaling", ["per_channel", slow("per_tensor")])
@pytest.mark.parametrize(("operands", "wide"), [("fp8", "QGMMA"), slow("int8", "IGMMA")])
def test_scaled_mm_uses_tensor_cores(operands, wide, scaling, m):
    args = ops.scaled_mm.spec.inputs(torch.bfloat16, "cpu", m, 256, 512, operands, scaling)
    found = tensor_core_instructions(*compiled(scaled_mm_triton.run, args))
    assert found == {wide} if m >= 64 else found  # Hopper's own instructions need 64 rows


@pytest.mark.covering("scheme m", "dtype m", "scheme dtype")
@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)], ids=str)
@pytest.mark.parametrize("scheme", ["gptq", slow("awq"), slow("w8a16"), slow("w4a8")])
def test_quant_matmul_uses_tensor_cores(scheme, dtype, m):
    args = ops.quant_matmul.spec.inputs(dtype, "cpu", m, 256, 512, scheme)
    found = tensor_core_instructions(*compiled(quant_matmul_triton.run, args))
    assert found == {"QGMMA" if scheme == "w4a8" else "HGMMA"} if m >= 64 else found


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 256])
@pytest.mark.parametrize("scheme", ["gptq", "awq", "w8a16"])
def test_ampere_and_small_groups(scheme, m):
    args = torch.randn(m, 512).half(), *packing.quantise(torch.randn(512, 256).half(), scheme, 32)
    for capability, name in ((80, "HMMA"), (90, "HGMMA" if m > 1 else "HMMA")):
        assert tensor_core_instructions(*compiled(quant_matmul_triton.run, args, capability)) == {name}


@pytest.mark.slow
def test_int8_on_ampere():
    args = ops.scaled_mm.spec.inputs(torch.float16, "cpu", 256, 256, 512, "int8")
    assert tensor_core_instructions(*compiled(scaled_mm_triton.run, args, 80)) == {"IMMA"}


@pytest.mark.slow
def test_a_float32_result_avoids_the_short_sums_of_fp8_tensor_cores():
    args = ops.scaled_mm.spec.inputs(torch.float32, "cpu", 256, 256, 512)
    assert tensor_core_instructions(*compiled(scaled_mm_triton.run, args)) == {"HGMMA"}
    args = ops.quant_matmul.spec.inputs(torch.float32, "cpu", 256, 256, 512, "w4a8")
    assert tensor_core_instructions(*compiled(quant_matmul_triton.run, args)) == {"HGMMA"}


@pytest.mark.slow
@pytest.mark.parametrize("cols", [128, 2048, 11008])
@pytest.mark.parametrize("scaling", ["per_token", "per_tensor", "static"])
def test_quantisation_reads_128_bits_and_saturates_in_hardware(scaling, cols):
    args = ops.scaled_fp8_quant.spec.inputs(torch.bfloat16, "cpu", 32, cols, scaling)
    sass = compiled(scaled_fp8_quant_triton.run, args)[-1].sass
    assert "LDG.E.128" in sass
    assert re.search(r"F2FP\.SATFINITE\.E4M3", sass)


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 256])
def test_the_narrowest_tiles_compile(m):
    """The interpreter takes products that are too small for the compiler."""
    for operands in ("fp8", "int8"):
        compiled(scaled_mm_triton.run, ops.scaled_mm.spec.inputs(torch.bfloat16, "cpu", m, 8, 8, operands))
    for scheme in ops.quant_matmul.spec.variants["scheme"]:
        compiled(
            quant_matmul_triton.run, ops.quant_matmul.spec.inputs(torch.bfloat16, "cpu", m, 8, 8, scheme)
        )


def ptx_for_ada(run, args):
    return compile_launches(lambda: run(*args), 89)[-1].asm["ptx"]


@pytest.mark.parametrize(
    ("run", "args"),
    [
        (
            scaled_mm_triton.run,
            ops.scaled_mm.spec.inputs(torch.bfloat16, "cpu", 16, 16, 512, "fp8", "per_tensor"),
        ),
        (quant_matmul_triton.run, ops.quant_matmul.spec.inputs(torch.bfloat16, "cpu", 16, 16, 512, "w4a8")),
    ],
    ids=["scaled_mm", "w4a8"],
)
def test_on_ada_fp8_sums_leave_the_tensor_cores_at_every_step(run, args):
    ptx = ptx_for_ada(run, args)
    loop = re.search(r"^(\$L__BB\w+):[^\n]*Loop Header(.*?)bra(?:\.uni)?\s+\1;", ptx, re.S | re.M)[2]
    assert re.search(r"mma\.sync\S*\.e4m3\.e4m3", loop)
    assert re.search(r"\badd(\.rn)?\.f32", loop)


def test_on_ada_a_cast_to_fp8_through_half_starts_from_a_value_that_half_holds():
    args = ops.scaled_fp8_quant.spec.inputs(torch.bfloat16, "cpu", 32, 128, "static")
    ptx = ptx_for_ada(scaled_fp8_quant_triton.run, args)
    narrowed = re.findall(r"cvt\.r[nz]\.f16\.f32\s+%\w+, (%\w+);", ptx)
    assert narrowed or "e4m3x2.f32" in ptx  # a newer Triton casts directly
    assert set(narrowed) <= set(re.findall(r"and\.b32\s+(%\w+), %\w+, -8192;", ptx))


def test_rounding_to_odd_makes_the_cast_through_half_the_direct_one():
    levels = torch.arange(127, dtype=torch.uint8).view(formats.FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * (1 + 2**-12)])
    values = torch.cat([near, -near, torch.tensor([0, 1e-30, 1e30, torch.inf, torch.nan])])
    direct = formats.to_fp8(values)
    assert not same_bits(formats.to_fp8(values.half()), direct)
    assert same_bits(formats.to_fp8(formats.rounded_to_odd(values).half()), direct)
    with emulate():
        by_kernel, _ = scaled_fp8_quant_triton.run(values[None, :-1], torch.ones(1))
    assert same_bits(by_kernel[0], direct[:-1])


@pytest.mark.gpu
def test_compiled_for_a_gpu_the_reference_survives_a_cast_through_half(monkeypatch):
    reference = ops.scaled_fp8_quant._pytorch_fallback
    args = torch.full((1, 8), 1.0625 + 2**-16, device="cuda"), torch.ones(1, device="cuda")  # just past a tie
    monkeypatch.setattr(scaled_fp8_quant_op, "to_fp8", lambda values: formats.to_fp8(values.half()))
    compiled = torch.compile(reference, backend="eager", fullgraph=True)
    assert [f(*args)[0].float().max().item() for f in (reference, compiled)] == [1.0, 1.125]
