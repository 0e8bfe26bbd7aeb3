"""The Triton matmul's machine code, compiled for a real card without one."""

import re

import pytest
import torch
from gpu_code import SHARED_BYTES, compile_launches, disassemble

from opbench import ops
from opbench.jit import emulate

DESCRIPTORS = [name for name, backend in ops.fused_matmul.backends.items() if backend.executor == "triton"]
TENSOR_CORES = re.compile(r"\bHG?MMA\b")


def compiled(descriptor, dtype, *, backward=False, capability=90, activation="gelu", m=512, n=1024, k=1024):
    """Each launch, once it is known to spill nothing and to fit in shared memory."""
    with emulate():
        kernel = ops.fused_matmul.backends[descriptor].loader()
    a, b, bias, _ = ops.fused_matmul.spec.inputs(dtype, "cpu", m=m, n=n, k=k)

    def call():
        result = kernel(a.requires_grad_(backward), b.requires_grad_(backward), bias, activation)
        if backward:
            result.backward(torch.ones_like(result))

    launches = compile_launches(call, capability)
    assert len(launches) == (3 if backward else 1)
    functions = []
    for launch in launches:
        (function,) = disassemble(launch.asm["cubin"])
        assert function.spilled_bytes == 0
        assert 0 < launch.metadata.shared + function.static_shared_bytes <= SHARED_BYTES[capability]
        functions.append(function)
    return functions


@pytest.mark.parametrize("descriptor", DESCRIPTORS)
def test_each_descriptor_uses_tensor_cores_on_sm_90(descriptor):
    (function,) = compiled(descriptor, torch.bfloat16)
    assert TENSOR_CORES.search(function.sass)
    assert re.search(r"\bLDGSTS\S*\.128", function.sass)  # tiles are prefetched, 16 bytes at a time


@pytest.mark.slow
@pytest.mark.parametrize("descriptor", DESCRIPTORS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"backward": True}),
        (torch.float16, {"activation": "silu"}),
        (torch.float16, {"activation": "gelu_tanh", "m": 1}),
        (torch.bfloat16, {"capability": 80, "activation": "relu"}),
        (torch.bfloat16, {"m": 77, "n": 3420, "k": 1280}),
        (torch.bfloat16, {"m": 32, "n": 3420, "k": 1280}),
        (torch.bfloat16, {"m": 64, "n": 1280, "k": 3420}),
        (torch.bfloat16, {"m": 77, "n": 1280, "k": 3420}),
    ],
    ids=str,
)
def test_so_do_its_other_launches(descriptor, dtype, options):
    assert all(TENSOR_CORES.search(each.sass) for each in compiled(descriptor, dtype, **options))


@pytest.mark.slow
@pytest.mark.parametrize("descriptor", DESCRIPTORS)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_uses_tensor_cores_only_where_pytorch_allows_tf32(descriptor, precision):
    switches = torch.backends.cuda.matmul
    before, switches.fp32_precision = switches.fp32_precision, precision
    try:
        (function,) = compiled(descriptor, torch.float32)
    finally:
        switches.fp32_precision = before
    assert bool(TENSOR_CORES.search(function.sass)) == (precision == "tf32")
