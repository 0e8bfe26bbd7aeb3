"""simd.h on each instruction set that it has code for."""

import platform

import pytest
import torch

from opbench.jit import CppKernel

SOURCE = """
#include "opbench/simd.h"
using namespace opbench;
template <class From, class To, bool Exp> void map(const From* x, To* out, int64_t n) {
  for_vectors(n, [=](int64_t i, auto count) {
    Floats values = load(x + i, count);
    store(out + i, Exp ? exp(values) : values, count);
  });
}
"""
HALVES = (torch.float16, torch.bfloat16)
TEMPLATES = [
    (torch.float32, torch.float32, True),
    *((half, torch.float32, False) for half in HALVES),
    *((torch.float32, half, False) for half in HALVES),
]


@pytest.fixture(scope="module", params=[None, "-march=x86-64-v3", "-march=x86-64"])
def apply(request):
    if request.param and (
        platform.machine() != "x86_64" or "AVX" not in torch.backends.cpu.get_cpu_capability()
    ):
        pytest.skip("needs an x86-64 CPU with AVX2")
    kernel = CppKernel(SOURCE, "map", "From*, To*, int64_t", templates=TEMPLATES)
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setenv("OPBENCH_CPU_FLAGS", request.param)
        kernel.build()

    def apply(x, dtype, exp=False):
        padded = torch.full((len(x) + 16,), 7, dtype=dtype)
        kernel(x, padded, len(x), template=(x.dtype, dtype, exp))
        assert (padded[len(x) :] == 7).all()
        return padded[: len(x)]

    return apply


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_widens_exactly(apply, dtype):
    assert_identical(apply(every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_matches_torch_at_and_beside_every_tie(apply, dtype):
    values = every_value(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    edges = torch.tensor([65519.9, 65520, 65536, 3.4e38, 1e-45])
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([values.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), edges, nans])
    assert_identical(apply(x, dtype), x.to(dtype))


def test_exp_is_within_two_ulps_and_keeps_special_values(apply):
    x = torch.linspace(-86, 88.72, 500_001)
    error = apply(x, torch.float32, exp=True).double() / x.double().exp() - 1
    assert error.abs().max() < 2 * 2**-23
    special = apply(
        torch.tensor([0, 88.73, 1e30, torch.inf, torch.nan, -1e30, -torch.inf]), torch.float32, True
    )
    assert special[:4].tolist() == [1, torch.inf, torch.inf, torch.inf]
    assert special[4].isnan()
    assert ((special[5:] >= 0) & (special[5:] < 1e-37)).all()
