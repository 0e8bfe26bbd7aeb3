"""Build CUDA source for the CPU and run it. The C++ files beside this one do the work."""

import ctypes
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from opbench.jit import cuda_headers, host_compiler
from opbench.jit.emulator.spans import Span, locate, spans_of
from opbench.jit.errors import BuildError, KernelFault
from opbench.jit.geometry import Geometry
from opbench.jit.source import flatten

HERE = Path(__file__).parent
MAX_SHARED_BYTES = 227 * 1024  # sm_90's limit, and the size of the buffer in runtime.h

# The sanitizer options make the compiler call a hook at each memory access. memory_checks.h defines
# those hooks, so the sanitizers' own libraries are never linked.
_KERNEL_FLAGS = ("-O1", "-g1", "-gdwarf-4", "-w", "-fno-strict-aliasing", "-fsanitize=thread,alignment")
_EXTERN_SHARED = re.compile(
    r"extern\s+(?:__align__\s*\(.*?\)\s*)?__shared__\s+(?:(?:__align__|alignas)\s*\(.*?\)\s+)?"
    r"([\w:<>, ]+?[ *]+)(\w+)\s*\[\s*\]\s*;"
)


class _Launch(ctypes.Structure):
    """`Launch` of runtime.h."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("spans", ctypes.POINTER(ctypes.c_size_t)),
        ("span_count", ctypes.c_size_t),
    )


class _Fault(ctypes.Structure):
    """`Fault` of runtime.h."""

    _fields_ = (
        ("message", ctypes.c_char * 256),
        ("block", ctypes.c_uint * 3),
        ("thread", ctypes.c_uint * 3),
        ("code_offset", ctypes.c_size_t),
        ("stray_address", ctypes.c_size_t),
        ("stray_size", ctypes.c_size_t),
    )


class EmulatedLibrary:
    def __init__(self, name: str, text: str, functions: Sequence[str], flags: Sequence[str]) -> None:
        self.path = _build(name, text, functions, flags)
        try:
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise BuildError(f"{name} uses something that the emulator lacks: {error}") from error
        self._entries = {f: self._library[f"opbench_entry_{index}"] for index, f in enumerate(functions)}

    def launch(
        self, function: str, geometry: Geometry, packed: bytes, tensors: Sequence[tuple[str, Tensor]]
    ) -> None:
        if geometry.shared_bytes > MAX_SHARED_BYTES:
            raise ValueError(f"{geometry.shared_bytes} bytes of shared memory are more than a GPU has")
        spans = spans_of(tensors)
        bounds = (ctypes.c_size_t * (2 * len(spans)))(*(edge for span in spans for edge in span[1:]))
        entry = ctypes.cast(self._entries[function], ctypes.c_void_p)
        launch, fault = _Launch(entry, packed, *geometry, bounds, len(spans)), _Fault()
        with _one_at_a_time:
            failed = self._library.opbench_emulate(ctypes.byref(launch), ctypes.byref(fault))
        if failed:
            raise KernelFault(self._describe(function, fault, spans))

    def _describe(self, function: str, fault: _Fault, spans: Sequence[Span]) -> str:
        what = fault.message.decode()
        if fault.stray_size:
            what += f", {locate(fault.stray_address, fault.stray_size, spans)}"
        lines = "".join(f", {line}" for line in _source_lines(self.path, fault.code_offset))
        return f"{what} (in {function}, block {tuple(fault.block)}, thread {tuple(fault.thread)}{lines})"


def _build(name: str, text: str, functions: Sequence[str], flags: Sequence[str]) -> Path:
    folders = cuda_headers.include_folders()
    if not any((folder / "crt/host_defines.h").is_file() for folder in folders):
        wheels = "nvidia-cuda-runtime, nvidia-cuda-crt and nvidia-cuda-cccl"
        if cuda_headers.release() == 12:
            wheels = "nvidia-cuda-runtime-cu12, nvidia-cuda-nvcc-cu12 and nvidia-cuda-cccl-cu12"
        raise BuildError(f"emulating CUDA needs its headers: install {wheels}")
    text = _EXTERN_SHARED.sub(r"\1* const \2 = (\1*)emulator::dynamic_shared;", text)
    entries = "".join(host_compiler.entry_point(*item) for item in enumerate(functions))
    text = f"// headers: {cuda_headers.version()}\n{flatten(HERE / 'device.h')}{text}{entries}"
    portable = [flag for flag in flags if flag.startswith(("-D", "-U", "-I"))]
    options = [*_KERNEL_FLAGS, *(f"-I{folder}" for folder in folders), *portable]
    kernel = host_compiler.compile_object(name, text, options)
    runtime = host_compiler.compile_object("emulator", flatten(HERE / "runtime.cpp"), ["-O2"])
    return host_compiler.link_library(name, [kernel, runtime])


def _source_lines(library: Path, offset: int) -> list[str]:
    """The `file:line` of a fault and of the calls inlined there, where addr2line is installed."""
    addr2line = shutil.which("addr2line")
    if not offset or not addr2line:
        return []
    command = [addr2line, "--basenames", "--inlines", "--exe", str(library), hex(offset)]
    found = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    ours = ("device.h", "intrinsics.h", "abi.h", "signature", "??")
    places = re.findall(r"^(.+):(\d+)", found, re.MULTILINE)
    return [f"{file}:{line}" for file, line in places if file not in ours]


def _renew_lock() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


_one_at_a_time = threading.Lock()  # the runtime's state is global
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
