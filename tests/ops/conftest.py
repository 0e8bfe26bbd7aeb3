import pytest

from opbench.jit import CppKernel


@pytest.fixture
def launches(monkeypatch):
    """The C++ kernels that have run, each as "forward" or "backward". RoPE has only a forward one."""
    record, launch = [], CppKernel.__call__

    def counted(kernel, *args, **kwargs):
        record.append("backward" if kernel.name.endswith("backward") else "forward")
        return launch(kernel, *args, **kwargs)

    monkeypatch.setattr(CppKernel, "__call__", counted)
    return record
