"""The GPU kernels compiled for real GPUs, and what the machine code shows. Needs no GPU."""

import re

import pytest
import torch
from gpu_code import compile_launches, disassemble
from torch.utils._pytree import tree_leaves

from opbench import ops
from opbench.jit import emulate
from opbench.ops.activations import silu_and_mul_cuda
from opbench.ops.experts import routing_cuda
from opbench.ops.indices import rope_index_cuda, window_index_cuda
from opbench.ops.norms import norm_cuda
from opbench.ops.positions import rope_cuda, rot_pos_emb_cuda

SHARED_WITHOUT_OPTING_IN = 48 * 1024
CUDA_KERNELS = [
    norm_cuda.FORWARD,
    norm_cuda.BACKWARD,
    silu_and_mul_cuda.FORWARD,
    silu_and_mul_cuda.BACKWARD,
    rope_cuda.ROPE,
    rot_pos_emb_cuda.ANGLES,
    routing_cuda.SPREAD,
    routing_cuda.COMBINE,
]
ALIGNED = [
    (ops.add_rmsnorm, {"cols": 2048}),
    pytest.param(ops.add_rmsnorm, {"cols": 16384, "float32_weight": True}, marks=pytest.mark.slow),
    (ops.layernorm, {"cols": 1280}),
    pytest.param(ops.layernorm, {"cols": 8192, "float32_weight": True}, marks=pytest.mark.slow),
    pytest.param(ops.rmsnorm, {"cols": 8192, "float32_weight": True}, marks=pytest.mark.slow),
    (ops.rmsnorm, {"cols": 16384}),
    pytest.param(ops.silu_and_mul, {"cols": 3420}, marks=pytest.mark.slow),
    (ops.silu_and_mul, {"cols": 11008, "packed": True}),
    (ops.rope, {"head_dim": 80}),
    pytest.param(
        ops.rope, {"head_dim": 128, "interleave": True, "partial_rotary": True}, marks=pytest.mark.slow
    ),
    (ops.m_rope, {"head_dim": 128}),
    (ops.rot_pos_emb, {}),
    (ops.permute, {"cols": 2048, "topk": 8}),
    (ops.unpermute, {"cols": 2048, "topk": 8, "probs": "float32"}),
    (ops.cross_entropy, {"classes": 151936}),
]
# Triton turns a size of 1 into a constant, and None too: each is another program.
DEGENERATE = [
    (ops.add_rmsnorm, {"rows": 1, "cols": 1}),
    (ops.layernorm, {"rows": 1, "cols": 1}),
    (ops.layernorm, {"rows": 1, "cols": 8193}),
    (ops.rmsnorm, {"rows": 1, "cols": 8193}),
    (ops.silu_and_mul, {"rows": 1, "cols": 1, "packed": True}),
    (ops.rope, {"batch": 1, "seq": 1, "heads": 1, "kv_heads": 0, "head_dim": 1}),
    (ops.rope, {"head_dim": 3, "interleave": True}),
    (ops.m_rope, {"batch": 1, "seq": 1, "head_dim": 6}),
    (ops.rot_pos_emb, {"images": 1, "frames": 1, "height": 1, "width": 1, "freqs": 1}),
    (ops.unpermute, {"tokens": 1, "cols": 1, "topk": 1}),
    (ops.unpermute, {"probs": "none"}),
    (ops.cross_entropy, {"rows": 1, "classes": 1, "reduction": "none"}),
]

every_gpu = pytest.mark.parametrize("capability", [90, pytest.param(80, marks=pytest.mark.slow)])


def case_id(value):
    return getattr(value, "name", None) or "-".join(map(str, value.values()))


def narrow_accesses(name):
    """What may move less than 128 bits at once, being one value a row: indices, weights and statistics."""
    if "rot_pos_emb" in name:
        return {"LDG"}  # it loads nothing else
    if "routing_spread" in name or "cross_entropy_forward" in name:
        return {"LDG", "STG"}
    return {"LDG"} if "routing" in name or "cross_entropy" in name else set()


def assert_128_bit(function):
    wide, narrow = (
        {a[:3] for a in function.accesses if (".128" in a) == is_wide} for is_wide in (True, False)
    )
    assert narrow <= narrow_accesses(function.name), function.accesses
    only = (
        {"STG"} if "rot_pos_emb" in function.name else {"LDG"} if "entropy_forward" in function.name else None
    )
    assert wide >= (only or {"LDG", "STG"}), function.accesses


def assert_fits(function):
    assert function.spilled_bytes == 0, function.name
    assert function.static_shared_bytes <= SHARED_WITHOUT_OPTING_IN


@every_gpu
@pytest.mark.parametrize("kernel", CUDA_KERNELS, ids=lambda kernel: kernel.name)
def test_cuda_kernels_move_128_bits_and_spill_nothing(kernel, capability):
    functions = disassemble(kernel.compile(capability))
    wide = [function for function in functions if "Li1E" not in function.name]
    assert len(wide) == len(functions) / 2 >= 3
    for function in functions:
        assert_fits(function)
    for function in wide:
        assert_128_bit(function)


@every_gpu
@pytest.mark.parametrize(
    "kernel", [rope_index_cuda.FILL, window_index_cuda.FILL], ids=lambda kernel: kernel.name
)
def test_cuda_index_kernels_spill_nothing(kernel, capability):
    for function in disassemble(kernel.compile(capability)):
        assert_fits(function)


def compile_triton(op, args, capability, trained):
    """Every launch of a forward and a backward pass."""
    with emulate():
        function = op.backends["triton"].loader()
    for arg in args[:trained]:
        if torch.is_tensor(arg) and arg.is_floating_point():
            arg.requires_grad_()

    def both_passes():
        results = [out for out in tree_leaves(function(*args)) if out.requires_grad]
        torch.autograd.backward(results, [torch.ones_like(out) for out in results])

    compiled = compile_launches(both_passes, capability)
    assert len(compiled) == 2
    assert all(kernel.metadata.shared <= SHARED_WITHOUT_OPTING_IN for kernel in compiled)
    return compiled


@pytest.mark.covering("op dtype", "op capability", "op options", "dtype capability")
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
def test_triton_kernels_move_128_bits_by_64_bit_offsets_and_spill_nothing(op, options, dtype, capability):
    args = op.spec.inputs(dtype, "cpu", **options)
    kernels = compile_triton(op, args, capability, 2 if op in (ops.rope, ops.m_rope) else 3)
    for kernel in kernels[: 1 if op is ops.rot_pos_emb else 2]:  # its backward writes two numbers a patch
        (function,) = disassemble(kernel.asm["cubin"])
        assert_fits(function)
        assert_128_bit(function)
        # Sizes and strides that small arrive as 32-bit integers, and a product of those could overflow.
        assert not re.findall(r"arith\.muli .*i32\b.*", kernel.asm["ttir"])


@pytest.mark.parametrize(("op", "options"), DEGENERATE, ids=case_id)
@pytest.mark.slow
def test_triton_kernels_compile_for_degenerate_shapes(op, options):
    kernels = compile_triton(op, op.spec.inputs(torch.float32, "cpu", **options), 90, 1)
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels)
