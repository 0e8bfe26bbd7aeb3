"""A private name that torch or Triton has lost costs one feature, with a message that names it."""

import subprocess
import sys

import pytest
import torch

import opbench
from opbench import ops
from opbench._compat import MissingFeature, cuda, graphs, private, why_missing, wrap
from opbench.jit import torch_compile
from opbench.virtual import activation

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine without a GPU")

KERNELS = """
import torch, triton, triton.language as tl, opbench

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)

def inputs(dtype, device, n=9):
    return (torch.randn(n, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return 2 * x

@double.register("kernel", backward=False)
def _(x):
    y = torch.empty_like(x)
    twice[(1,)](x, y, len(x))
    return y

def statuses(device, *names):
    frame = opbench.check(double, backends=[*names, "pytorch"], device=device, only="base").frame
    print(*(f"{device} {row.backend} {row.status} {row.reason}" for row in frame.itertuples()), sep="\\n")
"""


def output_of(project, script):
    file = project.write("script.py", script)
    done = subprocess.run([sys.executable, file], capture_output=True, text=True, env=project.env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def has_row(output, start, words=""):
    return any(line.startswith(start) and words in line for line in output.splitlines())


def test_a_missing_name_is_false_and_raises_when_used():
    gone = private("torch._C._no_such_name", "a feature")
    message = f"a feature needs torch._C._no_such_name, which torch {torch.__version__} does not have"
    assert not gone and str(gone) == message
    for use in (gone, lambda: gone.attribute, lambda: isinstance(1, gone)):
        with pytest.raises(MissingFeature, match="a feature needs"):
            use()
    assert why_missing(private("torch.cuda._cached_device_count", "a feature"), gone) == message
    assert not wrap("torch._no_such_module.name", pytest.fail)


def test_the_installed_versions_have_every_name():
    pytest.importorskip("triton")
    from opbench._compat import triton_internals

    assert (cuda.why_unavailable(), triton_internals.WHY_UNAVAILABLE) == ("", "")
    assert all((graphs.detect_fake_mode, graphs.InductorBackend))
    assert torch.nn.functional.linear.__module__ == graphs.NN_BUILTINS


@without_a_gpu
def test_without_a_name_of_torch_cuda_kernels_are_emulated_on_cpu_tensors(project, monkeypatch):
    monkeypatch.delattr(torch.cuda.graphs, "_graph_pool_handle")
    for name in ("library", "why_unavailable"):
        monkeypatch.setattr(activation, name, getattr(activation, name).__wrapped__)
    report = opbench.check(project.write("kernels.py", KERNELS), backends="kernel", only="base")
    assert report.frame[["device", "mode", "status"]].values.tolist() == [["cpu", "emulated", "ok"]]
    assert "the virtual GPU is unavailable: it needs torch.cuda.graphs._graph_pool_handle" in report.summary()


@without_a_gpu
def test_without_a_name_of_triton_only_triton_kernels_are_skipped(project):
    removal = "from triton.runtime import Autotuner\ndel Autotuner.check_disk_cache\n"
    output = output_of(
        project, f"{removal}{KERNELS}\nstatuses('cpu', 'kernel')\nstatuses('virtual', 'kernel')"
    )
    for device in ("cpu", "virtual"):
        needed = "needs triton.runtime.Autotuner.check_disk_cache"
        assert has_row(output, f"{device} kernel skipped", needed), output
        assert has_row(output, f"{device} pytorch ok"), output


@pytest.mark.slow
@without_a_gpu
def test_without_its_guards_the_virtual_gpu_skips_extensions_and_inductor(project):
    script = """
import os
os.environ["OPBENCH_WORKERS"] = "fork"
from torch._inductor.scheduler import Scheduler
from torch.utils import cpp_extension
del Scheduler.create_backend, cpp_extension._jit_compile

double.register("extension")(lambda x: cpp_extension.load_inline("mine", "", "// CUDA").double(x))
double.register("compiled")(lambda x: torch.compile(lambda x: x + x)(x))
statuses("virtual", "extension", "compiled")
"""
    output = output_of(project, KERNELS + script)
    assert has_row(output, "virtual extension skipped", "needs torch.utils.cpp_extension._jit_compile"), (
        output
    )
    assert has_row(output, "virtual compiled skipped", "Scheduler.create_backend"), output
    assert has_row(output, "virtual pytorch ok"), output


def test_without_dynamos_lookup_fusion_loses_only_its_next_backend(monkeypatch):
    monkeypatch.delattr("torch._dynamo.lookup_backend")
    with pytest.raises(
        MissingFeature, match=r"FusionExecutor\(then=...\) needs torch._dynamo.lookup_backend"
    ):
        opbench.FusionExecutor(then="eager")
    fusion = opbench.FusionExecutor()
    fusion.rewrite(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.RMSNorm(8, 1e-6))), torch.ones(2, 8))
    assert [rewrite.ops for rewrite in fusion.rewrites] == [("rmsnorm",)]


def test_a_module_whose_hooks_cannot_be_seen_is_not_taken_for_one_without():
    module = torch.nn.SiLU()
    del module._backward_hooks
    with pytest.raises(MissingFeature, match=r"needs torch\.nn\.Module\._backward_hooks"):
        graphs.has_hooks(module)


def test_without_the_count_of_dispatch_modes_torch_compile_declines(monkeypatch):
    monkeypatch.setattr(torch_compile, "dispatch_mode_count", private("torch._C._gone", "this backend"))
    x, weight = torch.ones(2, 8), torch.ones(8)
    assert "needs torch._C._gone" in ops.rmsnorm.backends["torch_compile"].declines((x, weight, 1e-6), {})
