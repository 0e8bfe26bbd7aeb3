"""The vLLM adapters and the table of vendor kernels, against a stand-in package and a pretended GPU."""

import contextlib
import gc
import importlib
import json
import runpy
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import opbench
from opbench import cli, ops, packing
from opbench.dispatch.decorator import FunctionOp
from opbench.ops.quantised import vllm_install, vllm_kernels
from opbench.targets import vendor_kernels

STAND_IN = Path(__file__).parents[1] / "helpers/vllm_stand_in"
RELEASES = list(json.loads((STAND_IN / "vllm/releases.json").read_text()))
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


def add_release(package, monkeypatch, change):
    """Install a release that follows 0.27.1, with the facts that `change` makes of that one's."""
    record = package / "releases.json"
    first = dict(list(json.loads(record.read_text()).items())[:2])
    record.write_text(json.dumps(first | {"9.0": change(first["0.27.0"] | first["0.27.1"])}))
    monkeypatch.setenv("VLLM_STAND_IN", "9.0")


def reported():
    """Why each kernel is unavailable, as the worker of `status` finds it."""
    return {name: vendor_kernels._in_vllm(name)[1] for name in ELEVEN.split()}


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


# Each kernel's op, backend, dtype, factory options and card.
USES = {
    "gptq_gemm": (ops.quant_matmul, "vllm", torch.half, {"scheme": "gptq"}, 9),
    "awq_gemm": (ops.quant_matmul, "vllm", torch.half, {"scheme": "awq", "m": [255, 256]}, 9),
    "gptq_marlin_gemm": (ops.quant_matmul, "vllm_marlin", torch.half, {"scheme": "gptq"}, 9),
    "awq_marlin_gemm": (ops.quant_matmul, "vllm_marlin", torch.half, {"scheme": "awq"}, 9),
    "allspark_w8a16_gemm": (ops.quant_matmul, "vllm", torch.half, {"scheme": "w8a16"}, 8),
    "cutlass_w4a8_mm": (ops.quant_matmul, "vllm", torch.bfloat16, {"scheme": "w4a8"}, 9),
    "cutlass_scaled_mm": (ops.scaled_mm, "vllm", torch.half, {}, 9),
    "scaled_fp8_quant": (ops.scaled_fp8_quant, "vllm", torch.half, {}, 9),
}
REMOVED_IN = {"allspark_w8a16_gemm": "0.31.0", "gptq_gemm": "0.36.0"}


def assert_near(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        assert (ours.float() - theirs.float()).norm() < 0.01 * theirs.float().norm()


@pytest.mark.parametrize("release", RELEASES)
def test_in_every_release_a_kernel_is_available_exactly_if_its_adapter_works(
    package, gpu, monkeypatch, release
):
    monkeypatch.setenv("VLLM_STAND_IN", release)
    importlib.import_module("vllm._custom_ops")
    torch.manual_seed(0)
    for kernel, (op, backend, dtype, options, gpu.major) in USES.items():
        is_gone = kernel in REMOVED_IN and release in RELEASES[RELEASES.index(REMOVED_IN[kernel]) :]
        reason = f"vLLM {release} has no {kernel}" if is_gone else ""
        assert reported()[kernel].partition(" in vllm")[0] == reason
        for sizes in [{"m": m} for m in options.get("m", ())] or [{}]:
            args = op.spec.inputs(dtype, "cpu", **options | sizes)
            if is_gone:
                with pytest.raises(opbench.Declined, match=reason):
                    on_cpu(op, backend).call_with_backend(backend, *args)
            else:
                assert_near(on_cpu(op, backend).call_with_backend(backend, *args), op.__wrapped__(*args))

    # `status` goes by a table, which must hold the calls that were really made.
    stand_in = sys.modules["vllm._release"]
    for name, keywords in stand_in.ran:
        listed = vllm_kernels.CALLS[name]
        assert keywords - set(listed.dropped.split()) == set(listed.keywords.split())
        operators = [name] if listed.operators is None else listed.operators
        assert set(stand_in.facts(f"{name} passes ")) == set(operators)


def renamed(name, old, new):
    return lambda facts: {
        key: fact.replace(old, new) for key, fact in facts.items() if key.endswith(f".{name}")
    }


@pytest.mark.parametrize(
    ("change", "kernel", "reason"),
    [
        (renamed("gptq_gemm", "use_v2_format", "format"), "gptq_gemm", "gptq_gemm of vLLM 9.0 differs"),
        (renamed("gptq_shuffle", "q_perm", "order"), "gptq_gemm", "gptq_shuffle of vLLM 9.0 differs"),
        (renamed("marlin_zero_points", "zp", "zeros"), "awq_marlin_gemm", "marlin_zero_points of vLLM 9.0"),
        (lambda facts: {"scalar_types": "uint4b8"}, "gptq_marlin_gemm", "has no attribute 'uint4'"),
        (lambda facts: {"torch.ops._C.awq_dequantize": None}, "awq_gemm", "_C has no awq_dequantize"),
        (lambda facts: {"vllm._custom_ops.gptq_gemm": None}, "gptq_gemm", "no gptq_gemm in vllm._custom_ops"),
        (renamed("cutlass_scaled_mm", "bias", "offset"), "cutlass_scaled_mm", "keyword argument 'bias'"),
    ],
)
def test_what_a_later_release_changes_is_unavailable_and_declined(
    package, gpu, monkeypatch, change, kernel, reason
):
    add_release(package, monkeypatch, change)
    assert reason in reported()[kernel] and not reported()["scaled_fp8_quant"]
    op, backend, dtype, options, _ = USES[kernel]
    twin = on_cpu(op, backend)
    assert (backend in twin.available_backends()) == (kernel in ("gptq_gemm", "awq_gemm"))  # it has others
    with pytest.raises(RuntimeError, match=reason):
        twin.call_with_backend(
            backend, *op.spec.inputs(dtype, "cpu", **options | ({"m": 8} if options else {}))
        )


def test_a_backend_is_unavailable_on_a_card_that_suits_none_of_its_kernels(vllm, gpu):
    gpu.major, gpu.minor = 7, 5
    assert "vllm" not in on_cpu(ops.scaled_fp8_quant).available_backends()
    assert "vllm" in on_cpu(ops.scaled_mm).available_backends()


@pytest.mark.parametrize("group", [32, 64, 96, 128, 160, 192, 256, 384, -1])
def test_gptq_gemm_gets_only_the_group_sizes_that_it_reads_correctly(vllm, group):
    torch.manual_seed(0)
    k = 480 if group == -1 else 4 * group
    args = torch.randn(2, k).half(), *packing.quantise(torch.randn(k, 8).half(), "gptq", group)
    if group in (96, 160, 192):
        with pytest.raises(opbench.Declined, match="groups of 32, 64 or a multiple of 128"):
            on_cpu(ops.quant_matmul).call_with_backend("vllm", *args)
    else:
        assert_near(on_cpu(ops.quant_matmul).call_with_backend("vllm", *args), ops.quant_matmul(*args))


@pytest.mark.parametrize(
    ("tokens", "n", "invariant", "kernel"),
    [
        ((5, 51), 128, "0", "awq_gemm"),
        ((4, 64), 128, "0", "awq_dequantize"),
        ((256,), 64, "0", "awq_dequantize"),
        ((1,), 128, "1", "awq_dequantize"),
    ],
)
def test_awq_dequantises_where_vllms_own_layer_does(vllm, monkeypatch, tokens, n, invariant, kernel):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    args = torch.randn(*tokens, 256).half(), *packing.quantise(torch.randn(256, n).half(), "awq")
    with torch.autocast("cpu") if kernel == "awq_dequantize" else contextlib.nullcontext():
        actual = on_cpu(ops.quant_matmul).call_with_backend("vllm", *args)
    assert_near(actual, ops.quant_matmul(*args))
    assert [name for name, _ in sys.modules["vllm._release"].ran] == [kernel]


def test_a_release_is_recorded_from_its_source_without_running_it(tmp_path, monkeypatch):
    sources = {
        "PKG-INFO": "Name: vllm\nVersion: 0.27.5\n",
        "vllm/scalar_type.py": "class scalar_types:\n    uint4 = 1 / 0\n",
        "vllm/_custom_ops.py": "1 / 0\ndef gptq_shuffle(w, bit: int = 4): torch.ops._C.gptq_shuffle(w, bit)",
        "csrc/torch_bindings.cpp": 'ops.def(\n"gptq_shuffle(Tensor! w, "  // a "remark"\n"int bit) -> ()");',
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    record = Path(shutil.copy(STAND_IN / "vllm/releases.json", tmp_path))
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/record_vllm.py"))
    before = script["whole"](json.loads(record.read_text()))
    monkeypatch.setattr(sys, "argv", ["record_vllm", str(tmp_path), "--record", str(record)])
    script["main"]()
    after = script["whole"](json.loads(record.read_text()))
    assert after.pop("0.27.5") == {
        "vllm._custom_ops.gptq_shuffle": "(w, bit: int=4)",
        "gptq_shuffle passes gptq_shuffle": "w, bit",
        "torch.ops._C.gptq_shuffle": "(Tensor! w, int bit) -> ()",
        "scalar_types": "uint4",
    }
    assert after == before


def test_a_weight_is_repacked_once_until_it_changes_and_is_not_kept_alive(vllm):
    op, args = on_cpu(ops.quant_matmul), ops.quant_matmul.spec.inputs(torch.half, "cpu")
    first = op.call_with_backend("vllm", *args)
    op.call_with_backend("vllm", args[0] * 2, *args[1:])
    assert [name for name, _ in sys.modules["vllm._release"].ran].count("gptq_shuffle") == 1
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


def test_each_way_that_one_kernel_can_be_missing(package, gpu, monkeypatch):
    gone = ["torch.ops._C.awq_gemm", "torch.ops._C.cutlass_w4a8_mm"]
    gone += ["vllm._custom_ops.gptq_gemm", "vllm._custom_ops.scaled_fp8_quant"]
    add_release(package, monkeypatch, lambda facts: dict.fromkeys(gone))
    append(package / "_C.py", 'library.define("cutlass_w4a8_mm(Tensor a) -> Tensor")')
    found = table()
    assert tuple(found.loc["gptq_gemm", ["found", "available"]]) == ("torch.ops._C.gptq_gemm", False)
    assert "extension did not load" in found.loc["awq_gemm", "reason"]
    assert "holds no CUDA kernel" in found.loc["cutlass_w4a8_mm", "reason"]
    assert "vLLM 9.0 has no scaled_fp8_quant" in found.loc["scaled_fp8_quant", "reason"]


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
