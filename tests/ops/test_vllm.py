"""The vLLM adapters and the table of vendor kernels, against a stand-in package and a pretended GPU."""

import gc
import importlib
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import opbench
from opbench import cli, ops, packing
from opbench.dispatch.decorator import FunctionOp
from opbench.ops.quantised import vllm_install
from opbench.targets import vendor_kernels

STAND_IN = Path(__file__).parents[1] / "helpers/vllm_stand_in"
ELEVEN = """gptq_gemm gptq_marlin_gemm awq_gemm awq_marlin_gemm cutlass_scaled_mm cutlass_w4a8_mm
cutlass_encode_and_reorder_int4b cutlass_pack_scale_fp8 allspark_w8a16_gemm allspark_repack_weight
scaled_fp8_quant"""
CRASH = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or importlib.util.find_spec("vllm") is not None,
    reason="a real GPU or vLLM would meet the pretended ones",
)


@pytest.fixture(autouse=True)
def no_added_kernels(monkeypatch):
    monkeypatch.setattr(vendor_kernels, "_added", {})


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of an installed copy of the stand-in, which nothing has imported yet."""
    shutil.copytree(STAND_IN, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "site/vllm"
    if extension := sys.modules.get("vllm._C"):
        extension.library._destroy()
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (card.major, card.minor))
    monkeypatch.setattr(vllm_install, "missing_device", lambda devices: None)
    return card


@pytest.fixture
def vllm(package, gpu):
    return importlib.import_module("vllm._custom_ops")


def append(path, text):
    path.write_text(f"{path.read_text()}\n{text}\n")


def on_cpu(op, name="vllm", **options):
    """The op with this one backend, as registered but for the device."""
    twin, backend = FunctionOp(op._pytorch_fallback, op.spec), op.backends[name]
    options = {"deviations": backend.deviations} | options
    twin.register_lazy(
        name, backend.loader, checker=backend.checker, devices="cpu", backward=False, **options
    )
    return twin


def table(*files):
    return opbench.vendor_status(*files).set_index("kernel")


HALVES = ["float16", "bfloat16"]
ADAPTERS = [
    (ops.scaled_fp8_quant, "vllm", {}, ["float32", *HALVES], 9),
    (ops.scaled_mm, "vllm", {}, HALVES, 9),
    (ops.quant_matmul, "vllm", {"scheme": ["gptq", "awq"]}, ["float16"], 9),
    (ops.quant_matmul, "vllm", {"scheme": "w8a16"}, HALVES, 8),
    (ops.quant_matmul, "vllm", {"scheme": "w4a8"}, ["bfloat16"], 9),
    (ops.quant_matmul, "vllm_marlin", {"scheme": ["gptq", "awq"]}, HALVES, 8),
]


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("op", "name", "variants", "dtypes", "major"), ADAPTERS)
def test_adapters_pass_the_validator(vllm, gpu, op, name, variants, dtypes, major, thorough, covering_checks):
    gpu.major, covering_checks.thorough = major, False
    few = {"only": ["base", "layout.transposed", "layout.misaligned", "contract.stale"], "probes": "quick"}
    options = {"dtypes": dtypes} if thorough else {"dtypes": dtypes[0], **few}
    report = opbench.check(on_cpu(op, name), backends=name, variants=variants, isolate=False, **options)
    assert report.ok, report
    assert set(report.frame.query("probe in ('base', 'contract.stale')")["status"]) == {"ok"}


def test_each_declared_deviation_is_real(vllm):
    declared = list(ops.scaled_fp8_quant.backends["vllm"].deviations)
    twin = on_cpu(ops.scaled_fp8_quant, deviations={})
    report = opbench.check(twin, backends="vllm", dtypes="float32", only=declared, isolate=False)
    assert set(report.failures["probe"]) == set(declared)


@pytest.mark.parametrize("name", ["vllm", "vllm_marlin"])
def test_a_gptq_zero_point_of_zero_does_not_become_sixteen(vllm, name):
    codes, zeros = torch.full((128, 64), 3), torch.zeros(1, 64, dtype=torch.int32)
    packed = packing.pack("gptq", codes, torch.ones(1, 64).half(), zeros)
    out = on_cpu(ops.quant_matmul, name).call_with_backend(name, torch.ones(2, 1, 128).half(), *packed)
    assert torch.equal(out, torch.full((2, 1, 64), 384.0).half())


@pytest.mark.parametrize(
    ("op", "dtype", "options", "major", "reason"),
    [
        (ops.scaled_mm, torch.float16, {"k": 40}, 9, "Triton kernel in place of CUTLASS"),
        (ops.scaled_mm, torch.float32, {}, 9, "float16 or bfloat16 result"),
        (ops.scaled_mm, torch.float16, {}, 8, "no torch.float8_e4m3fn kernel for compute capability 8.0"),
        (ops.scaled_mm, torch.float16, {"operands": "int8"}, 10, "no torch.int8 kernel"),
        (ops.quant_matmul, torch.bfloat16, {}, 9, "gptq_gemm needs a result and scales of torch.float16"),
        (ops.quant_matmul, torch.float16, {"scheme": "awq", "n": 64}, 9, "n a multiple of that size"),
        (ops.quant_matmul, torch.float16, {"scheme": "w8a16"}, 9, "8.0 to 8.9; this one has 9.0"),
        (ops.quant_matmul, torch.bfloat16, {"scheme": "w4a8"}, 10, "9.0; this one has 10.0"),
    ],
)
def test_what_a_kernel_cannot_take_is_declined(vllm, gpu, op, dtype, options, major, reason):
    gpu.major = major
    with pytest.raises(opbench.Declined, match=reason):
        on_cpu(op).call_with_backend("vllm", *op.spec.inputs(dtype, "cpu", **options))


def test_a_release_with_another_signature_is_declined(vllm):
    vllm.gptq_gemm = lambda a, b_q_weight, b_gptq_qzeros, b_gptq_scales, b_g_idx, use_exllama, bit: None
    with pytest.raises(opbench.Declined, match=r"follows vLLM 0\.27\.1.*use_v2_format"):
        on_cpu(ops.quant_matmul).call_with_backend("vllm", *ops.quant_matmul.spec.inputs(torch.half, "cpu"))


def test_a_weight_is_repacked_once_until_it_changes_and_is_not_kept_alive(vllm):
    op, args = on_cpu(ops.quant_matmul), ops.quant_matmul.spec.inputs(torch.half, "cpu")
    shuffles, shuffle = [], vllm.gptq_shuffle
    with mock.patch.object(vllm, "gptq_shuffle", lambda **given: shuffles.append(shuffle(**given))):
        first = op.call_with_backend("vllm", *args)
        op.call_with_backend("vllm", args[0] * 2, *args[1:])
        assert len(shuffles) == 1
        args[3].zero_()
        assert not torch.equal(op.call_with_backend("vllm", *args), first)
    weight = weakref.ref(args[1])
    del args
    gc.collect()
    assert weight() is None


def test_an_inference_tensor_that_changes_is_repacked(vllm):
    op = on_cpu(ops.quant_matmul)
    with torch.inference_mode():
        args = ops.quant_matmul.spec.inputs(torch.half, "cpu")
        first = op.call_with_backend("vllm", *args)
        args[1].zero_()
        assert not torch.equal(op.call_with_backend("vllm", *args), first)


@pytest.mark.parametrize(("op", "name"), {row[:2]: None for row in ADAPTERS})
def test_adapters_serve_only_on_request_and_are_never_emulated(package, op, name):
    assert not op.backends[name].automatic
    frame = opbench.check(op, backends=name, only="base").frame
    assert set(frame["status"]) == {"skipped"}
    assert frame["reason"].str.contains("no CUDA device").all()


@pytest.mark.slow
def test_a_backend_survives_an_import_that_crashes(package, gpu):
    append(package / "__init__.py", CRASH)
    with pytest.raises(RuntimeError, match="imports vllm is killed by signal 11"):
        on_cpu(ops.scaled_mm).call_with_backend("vllm", *ops.scaled_mm.spec.inputs(torch.half, "cpu"))


@pytest.mark.slow
def test_a_backend_imports_a_sound_install(package, gpu):
    assert "vllm" in on_cpu(ops.scaled_mm).available_backends()


def test_without_vllm_the_table_still_lists_every_kernel():
    found = table()
    assert list(found.index) == ELEVEN.split()
    assert list(found.columns) == ["purpose", "hardware", "found", "available", "reason"]
    assert set(found["reason"]) == {"the package vllm is not installed"}
    assert found.loc["cutlass_w4a8_mm", "hardware"] == "NVIDIA GPU, compute capability 9.0"
    assert not found["available"].any()


def test_kernels_are_found_without_a_gpu_and_without_importing_here(package):
    found = table()
    assert found.loc["awq_gemm", "found"] == "vllm._custom_ops.awq_gemm"
    assert found.loc["awq_marlin_gemm", "found"] == "vllm._custom_ops.marlin_gemm"
    assert found["reason"].str.startswith("no CUDA device").all()
    assert "vllm" not in sys.modules


@pytest.mark.parametrize(
    ("major", "lacking"), [(8, ELEVEN.split()[5:8]), (9, ["allspark_w8a16_gemm", "allspark_repack_weight"])]
)
def test_availability_follows_the_hardware(package, gpu, major, lacking):
    gpu.major = major
    assert list(table().query("not available").index) == lacking


def test_each_way_that_one_kernel_can_be_missing(package, gpu):
    extension = package / "_C.py"
    extension.write_text(extension.read_text().replace(" awq_gemm", "").replace("cutlass_w4a8_mm", ""))
    append(extension, 'library.define("cutlass_w4a8_mm(Tensor a) -> Tensor")')
    append(package / "_custom_ops.py", "del gptq_gemm, scaled_fp8_quant")
    found = table()
    assert tuple(found.loc["gptq_gemm", ["found", "available"]]) == ("torch.ops._C.gptq_gemm", True)
    assert "extension did not load" in found.loc["awq_gemm", "reason"]
    assert "holds no CUDA kernel" in found.loc["cutlass_w4a8_mm", "reason"]
    assert "vLLM 0.27.1 has no scaled_fp8_quant" in found.loc["scaled_fp8_quant", "reason"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('libcudart.so.13: cannot open')", "raises OSError: libcudart"),
        ("import absent_dependency", "No module named 'absent_dependency'"),
        ("raise SystemExit(3)", "raises SystemExit: 3"),
        ("def", "SyntaxError"),
        ("import os; os._exit(0)", "while importing vllm: the process exited with code 0"),
        (CRASH, "while importing vllm: killed by SIGSEGV"),
    ],
)
def test_a_broken_install_is_a_reason(package, source, reason):
    append(package / "__init__.py", source)
    opbench.add_vendor_kernel("mine", "a test", "any", lambda: True)
    found = table()
    assert found.loc[ELEVEN.split(), "reason"].str.contains(reason, regex=False).all()
    assert list(found.query("available").index) == ["mine"]


@pytest.mark.slow
def test_an_import_that_hangs_is_a_reason(package, monkeypatch):
    monkeypatch.setattr(vendor_kernels, "TIMEOUT", 3)
    append(package / "__init__.py", "import time; time.sleep(60)")
    assert set(table()["reason"]) == {"while importing vllm: no answer within 3 s"}


@pytest.mark.parametrize("workers", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_users_probes(package, monkeypatch, workers):
    monkeypatch.setenv("OPBENCH_WORKERS", workers)
    probes = {
        "crashes": (lambda: exec(CRASH), "while probing: killed by SIGSEGV"),
        "raises": (lambda: 1 / 0, "the probe raises ZeroDivisionError"),
        "explains": (lambda: "needs a licence", "needs a licence"),
        "forgets": (lambda: None, "its probe returns None"),
        "gptq_shuffle": (None, "no CUDA device"),
        "absent": (None, "vLLM 0.27.1 has no absent"),
        "awq_gemm": (lambda: True, ""),
    }
    for name, (probe, _) in probes.items():
        opbench.add_vendor_kernel(name, "a test", "any", probe)
    found = table()
    assert all(found.loc[name, "reason"].startswith(reason) for name, (_, reason) in probes.items())
    assert list(found.query("available").index) == ["awq_gemm"]
    assert len(found) == 11 + 6


def test_the_command_prints_the_table_with_a_files_kernels(tmp_path, capsys):
    file = tmp_path / "probes.py"
    file.write_text("import opbench\nopbench.add_vendor_kernel('[bold]mine', 'a test', 'any', lambda: True)")
    assert cli._call(["status", "scaled_mm", "--kernels", str(file)]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*ELEVEN.split(), "[bold]mine", "torch_compile"])
    assert len(table()) == 11


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="must be a function"):
        opbench.add_vendor_kernel("mine", "a test", "any", probe=True)
    with pytest.raises(ValueError, match="the name of a vendor kernel must be text"):
        opbench.add_vendor_kernel("", "a test", "any")
    with pytest.raises(ValueError, match="no such file"):
        table(tmp_path / "probes.py")
    for source, reason in (("1 / 0", "ZeroDivisionError"), (CRASH, "killed by SIGSEGV")):
        (tmp_path / "probes.py").write_text(source)
        with pytest.raises(ValueError, match=rf"cannot load .*probes\.py: {reason}"):
            table(tmp_path / "probes.py")
