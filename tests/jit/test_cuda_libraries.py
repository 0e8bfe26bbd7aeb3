from pathlib import Path

import pytest
import torch

from opbench.dispatch import Declined
from opbench.jit import CudaKernel, KernelFault, emulate

NAMES = ["scan", "sort", "groups", "matmul", "narrow", "math", "print", "assert", "unimplemented"]
USE = CudaKernel(Path(__file__).with_name("libraries.cu"), "use", "const float*, float*", templates=range(9))


def group_sums(x, size):
    return x[:128].view(-1, size).sum(1).repeat_interleave(size)


EXPECTED = {
    "scan": lambda x: x[:128].cumsum(0),
    "sort": lambda x: x.sort().values,
    "groups": lambda x: torch.cat([group_sums(x, 8), group_sums(x, 64)]),
    "matmul": lambda x: ((tile := x.half().float().view(16, 16)) @ tile.T + 1).flatten(),
    "narrow": lambda x: torch.cat([(x[:128].half() ** 2).float(), x[:128].to(torch.float8_e4m3fn).float()]),
    "math": lambda x: torch.cat([(1e6 * x[:128]).sin(), x[:128] ** 3 + x[:128].erf()]),
}


def run(name, x):
    out = torch.zeros_like(x)
    with emulate():
        USE(x, out, grid=1, block=128, template=NAMES.index(name))
    return out.cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_library_gives_pytorchs_result(name, device):
    x = torch.randn(256, generator=torch.Generator().manual_seed(0))
    expected = EXPECTED[name](x)
    torch.testing.assert_close(run(name, x.to(device))[: len(expected)], expected, atol=1e-5, rtol=1e-5)


def test_printf_reaches_pythons_output(capsys):
    run("print", torch.ones(1))
    assert capsys.readouterr().out == "3  1.50 text 10000000000%\n"


def test_a_failed_assert_is_a_fault():
    with pytest.raises(
        KernelFault, match=r"device-side assert: t < 100 .*thread \(100, 0, 0\), libraries\.cu"
    ):
        run("assert", torch.ones(1))


def test_an_unimplemented_instruction_is_declined_by_name_once_it_is_reached():
    assert run("unimplemented", torch.zeros(1)).item() == 0
    with pytest.raises(Declined, match=r"the PTX instruction vadd\.u32\.u32\.u32 at libraries\.cu:\d+"):
        run("unimplemented", torch.ones(1))


ARCH = CudaKernel("__global__ void arch(int* out) { *out = __CUDA_ARCH__; }", "arch", "int*")


@pytest.mark.parametrize(
    ("arch", "variable", "expected"), [(None, "", 890), ("sm_80", "sm_90", 800), (None, "90", 900)]
)
def test_the_architecture_can_be_chosen(monkeypatch, arch, variable, expected):
    monkeypatch.setenv("OPBENCH_EMULATED_ARCH", variable)
    out = torch.zeros(1, dtype=torch.int32)
    with emulate(arch=arch):
        ARCH(out, grid=1, block=1)
    assert out.item() == expected


def test_an_unknown_architecture_is_refused():
    with pytest.raises(ValueError, match="arch must be one of sm_80, sm_89, sm_90"), emulate(arch="sm_75"):
        pass


@pytest.mark.parametrize(("name", "dtype"), [("c10::Half", torch.half), ("at::BFloat16", torch.bfloat16)])
def test_torchs_16_bit_types_round_as_torch_does(name, dtype):
    source = """
    #include <torch/all.h>
    template <class T> __global__ void f(T* x) {
      T a = __ldg(x + threadIdx.x);
      a *= a + T(1);
      x[threadIdx.x] = a > 0 ? T(0.3f * a) : -a;
    }"""
    x = torch.randn(32, generator=torch.Generator().manual_seed(0)).to(dtype)
    a = x * (x + 1)
    with emulate():
        CudaKernel(source, "f", "T* x", templates=[name])(x, grid=1, block=32, template=name)
    assert torch.equal(x, torch.where(a > 0, (0.3 * a.float()).to(dtype), -a))
