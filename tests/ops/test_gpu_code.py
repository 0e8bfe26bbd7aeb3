"""The GPU kernels compiled for real GPUs, and what the machine code shows. Needs no GPU."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from opbench import ops
from opbench.jit import emulate
from opbench.ops.activations import silu_and_mul_cuda
from opbench.ops.norms import add_rmsnorm_cuda, rmsnorm_cuda
from opbench.ops.positions import rope_cuda

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
CUDA_KERNELS = [
    add_rmsnorm_cuda.FORWARD,
    rmsnorm_cuda.FORWARD,
    rmsnorm_cuda.BACKWARD,
    silu_and_mul_cuda.FORWARD,
    silu_and_mul_cuda.BACKWARD,
    rope_cuda.ROPE,
]
ALIGNED = [
    (ops.add_rmsnorm, {"cols": 2048}),
    (ops.add_rmsnorm, {"cols": 16384, "float32_weight": True}),
    (ops.rmsnorm, {"cols": 2048}),
    (ops.rmsnorm, {"cols": 8192, "float32_weight": True}),
    (ops.rmsnorm, {"cols": 16384}),
    (ops.silu_and_mul, {"cols": 3420}),
    (ops.silu_and_mul, {"cols": 11008, "packed": True}),
    (ops.rope, {"head_dim": 80}),
    (ops.rope, {"head_dim": 128, "interleave": True, "partial_rotary": True}),
]
# Triton turns a size of 1 into a constant, and None too: each is another program.
DEGENERATE = [
    (ops.add_rmsnorm, {"rows": 1, "cols": 1}),
    (ops.rmsnorm, {"rows": 1, "cols": 1}),
    (ops.rmsnorm, {"rows": 1, "cols": 8193}),
    (ops.silu_and_mul, {"rows": 1, "cols": 1, "packed": True}),
    (ops.rope, {"batch": 1, "seq": 1, "heads": 1, "kv_heads": 0, "head_dim": 1}),
    (ops.rope, {"head_dim": 3, "interleave": True}),
]

every_gpu = pytest.mark.parametrize("capability", [80, 90])


def case_id(value):
    return getattr(value, "name", None) or "-".join(map(str, value.values()))


@pytest.fixture
def disassemble(tmp_path):
    if not (TOOLS / "cuobjdump").exists():
        pytest.skip("this build of Triton has no cuobjdump")

    def dump(option):
        command = [TOOLS / "cuobjdump", option, tmp_path / "kernel.cubin"]
        return subprocess.run(
            command, env={"PATH": str(TOOLS)}, capture_output=True, text=True, check=True
        ).stdout

    def disassemble(cubin):
        """Each function's global loads and stores. Fails if any function spills."""
        (tmp_path / "kernel.cubin").write_bytes(cubin)
        assert set(re.findall(r"STACK:(\d+)", dump("-res-usage"))) == {"0"}
        functions = dump("-sass").split("Function : ")[1:]
        return {code.split()[0]: re.findall(r"\b(?:LDG|STG)\S*", code) for code in functions}

    return disassemble


def assert_128_bit(accesses):
    assert {access[:3] for access in accesses} == {"LDG", "STG"}
    assert [access for access in accesses if ".128" not in access] == []


@every_gpu
@pytest.mark.parametrize("kernel", CUDA_KERNELS, ids=lambda kernel: kernel.name)
def test_cuda_kernels_move_128_bits_and_spill_nothing(disassemble, kernel, capability):
    functions = disassemble(kernel.compile(capability))
    wide = [accesses for name, accesses in functions.items() if "Li1E" not in name]
    assert len(wide) == len(functions) / 2 >= 3
    for accesses in wide:
        assert_128_bit(accesses)


def compile_triton(monkeypatch, op, args, capability, needs_grad):
    """Every launch of a forward and a backward pass, specialised as Triton's JIT would."""
    target, compiled = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def compile_launch(kernel, *args, grid, warmup, **kwargs):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
        options, signature, constants, attrs = kernel._pack_args(backend, kwargs, *bound)
        source = ASTSource(kernel, signature, constants, attrs)
        compiled.append(triton.compile(source, target=target, options=options.__dict__))

    with emulate():
        function = op.backends["triton"].loader()
    monkeypatch.setattr(triton.JITFunction, "run", compile_launch)
    for arg in args[:needs_grad]:
        arg.requires_grad_()
    results = function(*args)
    results = [out for out in (results if isinstance(results, tuple) else [results]) if out.requires_grad]
    torch.autograd.backward(results, [torch.ones_like(out) for out in results])
    assert len(compiled) == 2
    assert all(kernel.metadata.shared <= 48 * 1024 for kernel in compiled)
    return [kernel.asm["cubin"] for kernel in compiled]


@every_gpu
@pytest.mark.parametrize(("op", "options"), ALIGNED, ids=case_id)
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float16, torch.float32)),
    ],
    ids=str,
)
def test_triton_kernels_move_128_bits_and_spill_nothing(
    disassemble, monkeypatch, op, options, dtype, capability
):
    for cubin in compile_triton(monkeypatch, op, op.spec.inputs(dtype, "cpu", **options), capability, 2):
        (accesses,) = disassemble(cubin).values()
        assert_128_bit(accesses)


@pytest.mark.parametrize(("op", "options"), DEGENERATE, ids=case_id)
def test_triton_kernels_compile_for_degenerate_shapes(monkeypatch, op, options):
    cubins = compile_triton(monkeypatch, op, op.spec.inputs(torch.float32, "cpu", **options), 90, 1)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
