import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opbench.dispatch import Declined
from opbench.jit import BuildError, CudaKernel, KernelFault, emulate

PLANTED = Path(__file__).with_name("planted.cu")
REVERSE = CudaKernel(PLANTED, "reverse", "const float* x, float* out, int n", templates=range(9))

FEATURES = """
__constant__ float kWeights[2] = {1, 10};

template <int Which> __global__ void feature(float* out, int n) {
  int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if constexpr (Which == 0) {  // three-dimensional grids and blocks, constants
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    out[block * 24 + t] = threadIdx.z * kWeights[1] + blockIdx.y * kWeights[0];
  } else if constexpr (Which == 1) {  // dynamic shared memory, a partial warp, an early return
    extern __shared__ float values[];
    if (t >= n) return;
    values[t] = t;
    __syncthreads();
    out[t] = values[n - 1 - t];
  } else if constexpr (Which == 2) {  // shared and global atomics
    __shared__ float total;
    if (t == 0) total = 0;
    __syncthreads();
    atomicAdd(&total, t);
    __syncthreads();
    if (t == 0) atomicAdd(out, total);
  } else {  // warp operations, in groups
    out[t] = __shfl_down_sync(~0u, t, 1, 8);
    out[32 + t] = __shfl_up_sync(~0u, t, 2, 16);
    out[64 + t] = __shfl_sync(t < 16 ? 0xffff : 0xffff0000, t, t < 16 ? 3 : 20);
    out[96 + t] = __popc(__ballot_sync(~0u, t % 3 == 0)) + 100 * __syncthreads_count(t < 5);
  }
}
"""
FEATURE = CudaKernel(FEATURES, "feature", "float*, int", templates=range(4))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On a GPU the same expectations hold natively, which checks the emulator itself."""
    with emulate():
        yield request.param


def reverse(fault, device="cpu", blocks=2):
    x = torch.arange(64.0 * blocks, device=device)
    out = torch.empty_like(x)
    REVERSE(x, out, len(x), grid=blocks, block=64, template=fault)
    return x, out


def assert_reverses(device="cpu"):
    x, out = reverse(0, device)
    assert torch.equal(out, 2 * x.view(-1, 64).flip(1).flatten())


def test_a_sound_kernel_passes(device):
    assert_reverses(device)


@pytest.mark.parametrize(
    ("fault", "message", "marked_line"),
    [
        (1, "missing barrier: thread .* shared memory", "early write|early read|before start"),
        (2, r"missing barrier: thread \d+ .* shared memory", "early write|early read"),
        (3, "misaligned (load|access): the address is 4 bytes past a multiple of 16", "misaligned"),
        (
            4,
            r"out-of-bounds store of 4 bytes, ending 4 bytes past the end of argument 2 \(float\* out",
            "past end",
        ),
        (5, "out-of-bounds load of 4 bytes, starting 4 bytes before argument 1", "before start"),
        (6, "divergent warp operation", "divergent"),
        (7, "missing barrier", "early write"),
        (8, r"read of unwritten shared memory: byte \d+ of the shared array spare", "unwritten"),
    ],
)
def test_a_planted_fault_is_caught_at_its_line(fault, message, marked_line):
    with emulate():
        with pytest.raises(KernelFault, match=message) as caught:
            reverse(fault)
        assert_reverses()
    line = int(re.search(r"planted\.cu:(\d+)", str(caught.value))[1])
    assert re.search(f"// ({marked_line})", PLANTED.read_text().splitlines()[line - 1])


def test_a_stray_store_is_stopped_before_it_lands():
    x, memory = torch.ones(64), torch.zeros(65)
    with emulate(), pytest.raises(KernelFault):
        REVERSE(x, memory[:64], 64, grid=1, block=64, template=4)
    assert memory[64] == 0


def test_three_dimensions(device):
    out = torch.empty(2, 3, 2, 4, 3, 2, device=device)
    FEATURE(out, 0, grid=(2, 3, 2), block=(2, 3, 4), template=0)
    expected = torch.arange(3.0).view(3, 1, 1, 1, 1) + 10 * torch.arange(4.0).view(4, 1, 1)
    assert torch.equal(out.cpu(), expected.expand(out.shape))


def test_dynamic_shared_memory_with_a_partial_warp(device):
    out = torch.empty(41, device=device)
    FEATURE(out, 41, grid=1, block=45, shared_bytes=60_000, template=1)
    assert out.tolist() == list(range(40, -1, -1))


def test_too_little_dynamic_shared_memory_is_caught():
    with emulate(), pytest.raises(KernelFault, match="4 bytes past the end of dynamic shared memory"):
        FEATURE(torch.empty(41), 41, grid=1, block=45, shared_bytes=160, template=1)


def test_atomics_do_not_race(device):
    out = torch.zeros(1, device=device)
    FEATURE(out, 0, grid=3, block=100, template=2)
    assert out.item() == 3 * sum(range(100))


def test_warp_operations(device):
    out = torch.empty(4, 32, device=device)
    FEATURE(out, 0, grid=1, block=32, template=3)
    assert out.tolist() == [
        [t if t % 8 == 7 else t + 1 for t in range(32)],
        [t if t % 16 < 2 else t - 2 for t in range(32)],
        [3] * 16 + [20] * 16,
        [511] * 32,
    ]


def test_launches_from_several_threads():
    with emulate() as emulation, ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_reverses, ["cpu"] * 16))
    assert emulation.launches == 16


def test_the_budget_declines_and_does_not_count():
    with emulate(max_programs=1) as outer, emulate() as inner:
        reverse(0, blocks=32)
        with pytest.raises(Declined, match="over the emulation budget: reverse launches 33 CUDA blocks"):
            reverse(0, blocks=33)
    assert (outer.launches, inner.launches) == (1, 1)


@pytest.mark.parametrize(
    "geometry",
    [
        {"grid": 1, "block": 1025},
        {"grid": 1, "block": (32, 33)},
        {"grid": 1, "block": 0},
        {"grid": (1, 65536), "block": 1},
        {"grid": -1, "block": 1},
        {"grid": 1, "block": 1, "shared_bytes": 300_000},
    ],
)
def test_a_launch_that_a_gpu_refuses_is_refused(geometry):
    with emulate(), pytest.raises(ValueError, match=r"limits|threads|shared memory"):
        FEATURE(torch.empty(1), 0, template=2, **geometry)


def test_cpu_tensors_are_refused_outside_emulation():
    with pytest.raises(TypeError, match="must be on cuda"):
        reverse(0)


@pytest.mark.parametrize(
    "build", [CudaKernel.build, lambda kernel: kernel.compile(80)], ids=["emulated", "native"]
)
def test_build_errors_show_the_compilers_message(build):
    with emulate():
        with pytest.raises(BuildError, match=r"source\W2\b.*oops"):
            build(CudaKernel("__global__ void f() {\n  oops;\n}", "f", ""))
        with pytest.raises(BuildError, match="stated signature does not match"):
            build(CudaKernel("__global__ void f(long long n) {}", "f", "int"))


@pytest.mark.parametrize("capability", [80, 90])
def test_the_emulated_sources_are_real_cuda(capability):
    assert REVERSE.compile(capability).startswith(b"\x7fELF")
    assert FEATURE.compile(capability).startswith(b"\x7fELF")
