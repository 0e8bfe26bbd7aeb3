"""Build the virtual GPU's library, and switch it on in this process."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from opbench._compat import cuda as bindings
from opbench.dispatch import cache, runners
from opbench.dispatch.devices import has_card, virtual_device
from opbench.jit import BuildError, host_compiler
from opbench.jit.source import flatten
from opbench.virtual import torch_cuda

_SOURCE = Path(__file__).parent / "runtime" / "library.cpp"


@functools.cache
def library() -> Path:
    """The path of the C++ library, which is built once for each torch. Raises BuildError."""
    if sys.platform != "linux" or torch.version.hip:
        raise BuildError("it needs Linux, and a CPU or CUDA build of torch")
    if why := bindings.why_unavailable():
        raise BuildError(why)
    home = Path(torch.__file__).parent
    flags = [
        *("-std=c++20", "-O1", "-w"),
        "-fno-access-control",  # a tensor's dispatch keys have no public setter
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{home / 'include'}", f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]
    text = f"// torch {torch.__version__} {torch.version.git_version}\n{flatten(_SOURCE)}"
    path = host_compiler.compile_library("the virtual GPU", text, flags)
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"it compiled but did not load: {error}") from error
    return path


@functools.cache
def why_unavailable() -> str:
    """Why this machine cannot have the virtual GPU. Empty if it can."""
    try:
        library()
    except BuildError as error:
        lines = str(error).splitlines()
        return next((line for line in lines if "error" in line), lines[0]).strip()
    return ""


def activate() -> None:
    """Switch the virtual GPU on in this process, permanently."""
    if virtual_device():
        return
    if has_card():
        raise RuntimeError("the virtual GPU cannot join a real one: set CUDA_VISIBLE_DEVICES to nothing")
    if why := why_unavailable():
        raise RuntimeError(f"the virtual GPU is unavailable: {why}")
    torch_cuda.install(str(library()))
    runners.forget_failures()  # backends that found no CUDA device
    cache.forget_all()
