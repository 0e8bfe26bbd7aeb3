"""Compile GPU kernels for a real card without one, and read the machine code."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may ask for


@dataclass
class Function:
    name: str
    cubin: bytes = field(repr=False)
    spilled_bytes: int
    static_shared_bytes: int

    @property
    def sass(self):
        """Its machine code. Starting the disassembler takes longer than compiling most kernels."""
        texts = _cuobjdump("-sass", self.cubin).split("Function : ")[1:]
        return {text.split()[0]: text for text in texts}[self.name]

    @property
    def accesses(self):
        """Its global loads and stores."""
        return re.findall(r"\b(?:LDG|STG)\S*", self.sass)


@functools.cache
def _cuobjdump(option, cubin):
    if not (TOOLS / "cuobjdump").exists():
        pytest.skip("this build of Triton has no cuobjdump")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [TOOLS / "cuobjdump", option, file.name]
        return subprocess.check_output(command, env={"PATH": str(TOOLS)}, text=True)


def disassemble(cubin):
    usage = _cuobjdump("-res-usage", cubin)
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", usage)
    assert len(found) == usage.count("Function ") > 0
    return [Function(name, cubin, int(stack), int(shared)) for name, stack, shared in found]


def compile_launches(call, capability):
    """Triton's compiled kernel for each launch that `call()` makes, specialised as by its JIT. None runs."""
    target, compiled = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def compile_launch(kernel, *args, grid, warmup, **kwargs):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
        options, signature, constants, attrs = kernel._pack_args(backend, kwargs, *bound)
        source = ASTSource(kernel, signature, constants, attrs)
        compiled.append(triton.compile(source, target=target, options=options.__dict__))

    with mock.patch.object(triton.JITFunction, "run", compile_launch):
        call()
    return compiled
