"""The built-in ops in a fresh process: with little installed, and with a vendor's package."""

import os
import subprocess
import sys
import textwrap

import pytest


def run(script, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OPBENCH_STRICT": "0"} | environment
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)


def test_import_a_cpu_call_and_vmap_load_nothing_heavy():
    run("""
        import sys, torch
        before = set(sys.modules)
        from opbench import ops

        ops.rmsnorm(torch.ones(2, 8), torch.ones(8))
        loaded = set(sys.modules) - before
        heavy = {"triton", "cuda", "pandas", "matplotlib", "IPython", "torch._dynamo"}
        assert not heavy & loaded, heavy & loaded
        assert ops.rmsnorm.backend == "cpp"
        assert all(getattr(ops, name).name == name for name in ops.__all__)  # no folder hides an op

        torch.vmap(ops.rmsnorm)(torch.ones(3, 2, 8), torch.ones(3, 8))
        assert "torch._dynamo" not in sys.modules
    """)


@pytest.mark.slow
def test_without_triton_nvrtc_or_a_compiler(tmp_path):
    script = """
        import sys, pytest, torch
        sys.modules["triton"] = sys.modules["cuda"] = None
        import opbench
        from opbench import jit, ops

        for op in (ops.rmsnorm, ops.rope, ops.permute, ops.cross_entropy):
            assert [name for name in op.available_backends() if name != "torch_native"] == ["pytorch"]
            assert "no C++ compiler" in op.backends["cpp"].failure
            assert "no C++ compiler" in op.backends["torch_compile"].failure
            with pytest.warns(opbench.FallbackWarning, match="install g"):
                op(*op.spec.inputs(torch.float32, "cpu"))
            with jit.emulate(), pytest.raises(ImportError, match="triton"):
                op.backends["triton"].loader()
        torch.version.cuda = "99.0"  # a release whose NVRTC is not installed
        with pytest.raises(jit.BuildError, match="install nvidia-cuda-nvrtc"):
            jit.CudaKernel("__global__ void f() {}", "f", "").compile(90)
    """
    run(script, PATH=str(tmp_path), CXX="")


def test_external_accel_serves_the_ops_that_it_has(tmp_path):
    (tmp_path / "external_accel").mkdir()
    (tmp_path / "external_accel/__init__.py").write_text(
        textwrap.dedent("""
            import torch

            calls = []

            def rmsnorm(x, weight, eps=1e-6):
                calls.append(eps)
                return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
        """)
    )
    script = """
        import torch, external_accel
        from opbench import ops

        x, weight = torch.randn(2, 8), torch.randn(8)
        ours = ops.rmsnorm.call_with_backend("cpp", x, weight, 0.5)
        torch.testing.assert_close(ops.rmsnorm(x, weight, 0.5), ours)
        assert external_accel.calls == [0.5]
        assert (ops.rmsnorm.backend, ops.rope.backend) == ("external_accel", "cpp")
        assert "has no rope" in ops.rope.backends["external_accel"].failure
    """
    run(script, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
