"""CUDA extensions on the virtual GPU. A build takes most of a minute, so there are two."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opbench
from opbench.dispatch.devices import has_card, virtual_device
from opbench.jit import BuildError, KernelFault, cuda_headers, host_compiler
from opbench.jit.emulator import session
from opbench.jit.errors import Unsupported
from opbench.profiling.operators import watching_operators
from opbench.targets import gpu_code
from opbench.virtual.card import CARD
from opbench.virtual.extensions import symbols, toolchain, units

CASES = Path(__file__).parent / "extension" / "cases.cu"


def why_no_nvcc():
    try:
        toolchain.find_nvcc()
    except Unsupported as error:
        return str(error)
    return ""


pytestmark = pytest.mark.skipif(has_card(), reason="about the virtual GPU")
with_nvcc = pytest.mark.skipif(bool(why_no_nvcc()), reason=why_no_nvcc())


@pytest.fixture
def cpp_extension(tmp_path, monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    return cpp_extension


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    from torch.utils.cpp_extension import load

    folder = tmp_path_factory.mktemp("torch_cache")
    flags = ["-DFACTOR=3", "-O3", "-gencode arch=compute_70,code=sm_70"]
    module = load(
        "cases", [CASES], extra_cuda_cflags=flags, extra_ldflags=["-lcublas"], build_directory=folder
    )
    assert not list(folder.iterdir())
    return module


IN_EMULATE = f"""
import torch
from torch.utils.cpp_extension import load
from opbench.jit import emulate

x = torch.arange(100.0)[50:]
with emulate() as emulation:
    flags = ["-DFACTOR=3", "-O3"]
    cases = load("cases", [{str(CASES)!r}], extra_cuda_cflags=flags, extra_ldflags=["-lcublas"])
    y = cases.scale(x, 0, 1)
assert y.is_cpu and torch.equal(y, 3 * x) and emulation.launches == 1
"""


@with_nvcc
@pytest.mark.slow
def test_inside_emulate_an_extension_takes_cpu_tensors(cpp_extension):
    subprocess.run([sys.executable, "-c", IN_EMULATE], check=True)


@with_nvcc
@pytest.mark.gpu
@pytest.mark.slow
class TestABuiltExtension:
    @pytest.fixture
    def x(self):
        return torch.arange(50.0, device="cuda")

    @pytest.fixture(params=["pybind11", "TORCH_LIBRARY"])
    def scale(self, request, cases):
        return cases.scale if request.param == "pybind11" else torch.ops.opbench_test_extension.scale

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_a_launcher_runs_its_kernel(self, scale, x, dtype):
        with session.budget(None) as emulation:
            assert torch.equal(scale(x.to(dtype), 0, 1), 3 * x.to(dtype))
        assert emulation.launches == 1

    def test_a_fault_names_the_kernel_the_argument_and_the_line(self, scale, x):
        line = next(n for n, text in enumerate(CASES.read_text().split("\n"), 1) if "// the store" in text)
        with pytest.raises(KernelFault) as fault:
            scale(x, 1, 1)
        for part in ("scale_kernel<float>", "past the end of argument 2 (float* y)", f"cases.cu:{line}"):
            assert part in str(fault.value)

    def test_a_worker_loads_the_extension_of_a_notebook(self, cases, x):
        found = opbench.check(
            lambda x: 3 * x, lambda x: cases.scale(x, 0, 1), inputs=(x,), only="base", backward=False
        )
        assert found.ok and found.frame["launches"].sum() > 0, found
        assert gpu_code.sign_of(lambda x: cases.scale(x, 0, 1)) == gpu_code.Sign.KERNEL

    def test_a_launch_over_the_budget_is_declined(self, scale, x):
        with session.budget(0), pytest.raises(session.OverBudget):
            scale(x, 0, 1)

    @pytest.mark.parametrize(("rows", "why"), [(65536, "outside CUDA's limits"), (0, "grid is empty")])
    def test_a_launch_that_a_card_refuses_raises(self, scale, x, rows, why):
        with pytest.raises(ValueError, match=why):
            scale(x, 0, rows)

    def test_pointers_are_followed_through_structs_and_tables(self, cases, x):
        a, b = x[:20].clone(), x[20:40].clone()
        before = torch.cuda.memory_allocated()
        count = cases.weigh(a, b)[1]
        assert torch.cuda.memory_allocated() == before
        sums, later = cases.weigh(a, b)
        assert torch.equal(sums, 2 * a + 5 * b)
        assert later == count + 1
        with pytest.raises(
            KernelFault, match=r"an allocation that the pointer at byte 8 of argument 1 \(Job job\)"
        ):
            cases.weigh(a, b[:19].clone())

    def test_its_copies_and_waits_are_watched(self, cases, x):
        events, rows = [], x[:20].clone()
        with watching_operators(events.append):
            cases.weigh(rows, rows)
        copy, wait = ("copy", "cudaMemcpy"), ("wait", "cudaMemcpy")
        assert [each[:2] for each in events] == [
            copy,
            copy,
            wait,
            ("wait", "cudaEventSynchronize"),
            copy,
            wait,
        ]

    def test_much_shared_memory_must_be_asked_for(self, cases, x):
        with pytest.raises(ValueError, match="cudaFuncSetAttribute"):
            cases.stage(x, 64 << 10, 48 << 10)
        with pytest.raises(RuntimeError, match="CUDA error: invalid argument"):
            cases.stage(x, 64 << 10, 1 << 20)
        cases.stage(x, 64 << 10, 64 << 10)
        assert x[0] == 7

    def test_a_cooperative_launch_holds_the_blocks_that_occupancy_promises(self, cases):
        read = cases.rotate(0)
        assert len(read) >= CARD.multi_processor_count
        assert read.tolist() == [*range(1, len(read)), 0]
        with pytest.raises(ValueError, match="cooperative"):
            cases.rotate(1)

    def test_a_graph_holds_launches_and_fills(self, cases, x):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            cases.clear(x, 8)
            y = cases.scale(x, 0, 1)
        assert x[1] == 1
        x += 1
        graph.replay()
        assert y[:4].tolist() == [0, 0, 9, 12]

    def test_a_fill_past_its_tensor_is_a_fault(self, cases, x):
        with pytest.raises(KernelFault, match="cudaMemset of 204 bytes ends 4 bytes past"):
            cases.clear(x, 204)

    def test_the_runtime_describes_the_card_and_keeps_the_last_error(self, cases):
        assert cases.describe() == (CARD.name, CARD.total_memory, CARD.shared_memory_per_block_optin)
        assert cases.errors() == ["cudaErrorMemoryAllocation", "out of memory", "cudaSuccess"]

    @pytest.mark.parametrize(
        ("function", "named"),
        [
            ("call_cublas", "cublasCreate"),
            ("take_handle", "at::cuda::getCurrentCUDABlasHandle"),
            ("take_memory", "CUDACachingAllocator"),
        ],
    )
    def test_a_function_without_a_stand_in_is_named(self, cases, function, named):
        with pytest.raises(Unsupported, match=named):
            getattr(cases, function)()

    @pytest.mark.usefixtures("cases")  # which builds the runtime
    def test_a_compile_error_names_the_line_of_this_file(self, cpp_extension):
        source = """
            __global__ void broken(float* y) {
              *y = undeclared_value;
            }
        """
        line = next(
            n for n, text in enumerate(Path(__file__).read_text().split("\n"), 1) if "*y = und" in text
        )
        with pytest.raises(BuildError, match=rf"test_extensions.py, line {line}\b.*undeclared_value"):
            cpp_extension.load_inline("broken", "", source, no_implicit_headers=True)

    @pytest.mark.usefixtures("cases")
    def test_a_missing_header_of_a_cuda_library_is_declined_at_the_call(self, cpp_extension):
        module = cpp_extension.load_inline(
            "lacking", "", "#include <cudnn_absent.h>", no_implicit_headers=True
        )
        with pytest.raises(Unsupported, match=r"cudnn_absent\.h"):
            module.forward()


SOLUTION = '''
import torch
from torch.utils.cpp_extension import load_inline

source = """
#include <torch/extension.h>

__global__ void add_one_kernel(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + 1;
}

torch::Tensor add_one(torch::Tensor x, int excess) {
    x = x.contiguous();
    auto y = torch::empty_like(x);
    int n = x.numel() + excess;
    if (n) add_one_kernel<<<(n + 63) / 64, 64>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
    return y;
}
"""
declaration = "torch::Tensor add_one(torch::Tensor x, int excess);"
extension = load_inline("add_one", declaration, source, functions="add_one")

class Model(torch.nn.Module):
    def forward(self, x): return x + 1

class ModelNew(torch.nn.Module):
    def forward(self, x): return extension.add_one(x, EXCESS)

size = 100
def get_inputs(): return [torch.randn(size)]
def get_init_inputs(): return []
'''


@with_nvcc
@pytest.mark.slow
def test_check_runs_a_kernelbench_solution_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0")
    rows = {}
    for excess in (0, 1):
        (path := tmp_path / f"solution_{excess}.py").write_text(SOLUTION.replace("EXCESS", str(excess)))
        rows[excess] = opbench.check(path, backends="candidate").frame
    assert set(rows[0].status) <= {"ok", "skipped"}
    assert set(rows[0][rows[0].status == "ok"]["mode"]) == {"emulated"}
    reasons = " ".join(rows[1].reason.dropna())
    assert "solution_1.py, line 10" in reasons
    assert "argument 1 (float const* x)" in reasons


@pytest.mark.gpu
def test_without_nvcc_a_call_is_declined_with_the_remedy(cpp_extension, monkeypatch):
    monkeypatch.setattr(cuda_headers, "installations", list)
    monkeypatch.setenv("CXX", host_compiler.find_compiler()[0])
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolchain, "find_nvcc", toolchain.find_nvcc.__wrapped__)
    with pytest.raises(Unsupported, match=r"opbench\[nvcc\]"):
        cpp_extension.load_inline("any", "", "// CUDA").forward()


@with_nvcc
@pytest.mark.parametrize("name", ["main.cpp", pytest.param("main.cu", marks=pytest.mark.slow)])
def test_a_unit_is_rebuilt_when_any_header_that_it_read_changes(tmp_path, monkeypatch, name):
    monkeypatch.setenv("OPBENCH_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "my #1 é").mkdir()
    (folder / name).write_text("#include <a.h>")
    flags = [f"-I{tmp_path / 'earlier'}", f"-I{folder}"]
    command = toolchain.cuda_command(flags, 80) if name == "main.cu" else toolchain.host_command(flags)

    def compiled(**headers):
        for header, text in headers.items():
            (folder / f"{header}.h").write_text(text)
        return units.output(units.compile_unit(units.Source.read(folder / name), command))

    first = compiled(a="int one;")
    assert compiled() == first
    second = compiled(a='#include "b.h"', b="int two;")
    assert len({first, second, compiled(b="int three;")}) == 3
    with pytest.raises(BuildError, match="four"):
        compiled(b="int x = four;")
    assert compiled(b="int two;") == second
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/a.h").write_text("int hides_the_other;")
    assert b"hides_the_other" in compiled()


@with_nvcc
def test_a_build_is_for_the_emulated_card_whatever_the_flags_ask_for():
    flags = [
        "-arch",
        "sm_70",
        "--generate-code=arch=compute_90a,code=sm_90a",
        "-Xptxas",
        "-O3",
        "-O2",
        "-DKEPT",
    ]
    command = " ".join(toolchain.cuda_command(flags, 80))
    assert "-Xptxas -O3 -DKEPT" in command
    assert "-arch=compute_80" in command
    assert "sm_70" not in command
    assert "sm_90a" not in command


def test_a_kernels_signature_is_read_from_its_symbol_and_its_source():
    name, types = symbols.signature("_ZN3ops4normIfLi4EEEvPKT_St4pairIiiEi")
    assert (name, types) == ("ops::norm<float, 4>", ["float const*", "std::pair<int, int>", "int"])
    text = "__global__ void __launch_bounds__(64) norm(T* x, /* a, b */ pair<int, int> size, int n = 1) {"
    assert symbols.parameter_names(name, 3, [text]) == ["x", "size", "n"]
    assert symbols.parameter_names(name, 3, [text, text.replace("size", "other")]) == ["", "", ""]


@pytest.mark.gpu
def test_blocks_are_found_by_address_and_may_exceed_the_machine():
    gpu = virtual_device()
    gpu.limit_memory(20)
    try:
        huge = torch.empty_like(torch.empty(2**35 + 1, device="cuda"))
    finally:
        gpu.limit_memory(1)
    huge[-1] = 2
    start, stop = huge.data_ptr(), huge.data_ptr() + huge.nbytes
    assert huge[-1].item() == 2
    assert [gpu.block_at(address) for address in (start, stop, stop + 1)] == [(start, stop)] * 2 + [None]
    del huge
    assert gpu.block_at(stop) is None
