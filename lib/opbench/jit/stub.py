"""Builds stub.cpp, the CPython extension that describes calls, allocates results and launches kernels."""

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opbench._compat.dispatcher import dual_level_variable, implementation_address
from opbench.jit import cache, host_compiler
from opbench.jit.errors import BuildError
from opbench.jit.source import flatten

VARIABLE = "OPBENCH_STUB"

failure: str | None = None  # why the last `build` gave None


def build(new_empty: Callable[..., Any], measure_rows: Callable[..., Any]) -> ModuleType | None:
    """Compile and import the stub, or return None. It leaves unusual tensors to the two functions."""
    global failure
    try:
        stub = _import(_compile())
        sample = torch.empty(0, dtype=torch.float64, device="cpu")
        types = torch.Tensor, torch.nn.Parameter, torch.Size, torch.device
        address = implementation_address(sample)
        stub.prepare(*types, sample, address, sample.dtype, dual_level_variable(), new_empty, measure_rows)
    except Exception as error:  # no call of an op depends on the stub
        failure = str(error) or repr(error)
        return None
    return stub


@functools.cache
def is_kept() -> bool:
    """Whether later processes would find it built."""
    return cache.keeps_builds()


def notice() -> str:
    """Say why the last `build` failed. Empty if none did."""
    lines = (failure or "").splitlines()
    cause = next((line for line in lines if "error" in line), "".join(lines[:1]))
    return cause and f"small calls are slower, since the stub is unavailable: {cause}"


def _compile() -> Path:
    if os.environ.get(VARIABLE) == "0":
        raise BuildError(f"{VARIABLE} is 0")
    python, package = Path(sysconfig.get_path("include")), Path(torch.__file__).parent
    headers = package / "include"
    if not (headers / "ATen").is_dir():  # as in conda
        headers = Path(sys.prefix, "include")
    for header in (python / "Python.h", headers / "ATen/core/TensorBase.h"):
        if not header.is_file():
            raise BuildError(f"{header} is missing")
    # It reads torch's objects in place, so the key names the exact builds of torch and Python.
    versions = (torch.__version__, torch.version.git_version, sys.version)
    flags = [
        *("-std=c++2a", "-O2", "-fno-plt", "-w", "-Wfatal-errors", "-DNDEBUG", f"-I{python}", f"-I{headers}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-L{package / 'lib'}", f"-Wl,-rpath,{package / 'lib'}", "-ltorch_python"),
    ]
    text = flatten(Path(__file__).with_suffix(".cpp"))
    return host_compiler.compile_library("stub", f"{text}// {versions!a}\n", flags)


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("opbench_stub", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
