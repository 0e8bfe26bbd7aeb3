"""CUDA source to machine code with NVRTC, behind the build cache. Needs no GPU, driver or toolkit.

NVRTC is called through ctypes. cuda-bindings loads only the NVRTC of its own release, which need not be
torch's, and a CUDA 12 driver cannot load what CUDA 13 compiles.
"""

import base64
import contextlib
import ctypes
import functools
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

from opbench import sources
from opbench.jit import cuda_headers, device_includes, header_search
from opbench.jit.cache import cached
from opbench.jit.device_code import DEFAULT_DEVICE, compile_device_code
from opbench.jit.errors import BuildError, CompileError
from opbench.jit.inputs import Inputs
from opbench.jit.source import INCLUDE, flag_values, named_folders


@dataclass(frozen=True)
class Binary:
    image: bytes  # a cubin, or PTX for a GPU that is newer than NVRTC
    symbols: dict[str, str]  # C++ name -> mangled name
    ptx: str  # of the same compile, with line information


def compile_cuda(
    name: str,
    text: str,
    functions: Sequence[str],
    capability: int,
    flags: Sequence[str] = (),
    assemble: bool = True,
) -> Binary:
    """Compile for a compute capability such as 90. Without `assemble`, to PTX alone.

    A text that NVRTC rejects as it is, for host code or standard headers, is reduced to its device code.
    """
    nvrtc = _load(cuda_headers.release())
    version, supported = _version(nvrtc), architectures()
    native = assemble and capability in supported
    older = [arch for arch in supported if arch <= capability]
    if not older:
        raise BuildError(f"NVRTC {version} supports sm_{min(supported)} and later, not sm_{capability}")
    options = [
        f"--gpu-architecture={'sm' if native else 'compute'}_{max(older)}",
        "--std=c++17",
        "--generate-line-info",  # for compute-sanitizer and Nsight; the code is the same
        *(f"--include-path={folder}" for folder in cuda_headers.include_folders()),
        *flags,
    ]

    texts = {text}  # all that NVRTC is given

    def compile_part(part: str, wanted: Sequence[str] = functions) -> Binary:
        # The option admits constexpr functions and constants that have no __device__, as nvcc does.
        lenient = options if set(DEFAULT_DEVICE) & set(flags) else [*options, DEFAULT_DEVICE[0]]
        lenient = [f"--include-path={device_includes.STAND_INS}", *lenient]
        texts.update([part, *device_includes.stand_ins().values()])
        return _compile(nvrtc, name, part, wanted, lenient, native, device_includes.stand_ins())

    def build(output: Path) -> Inputs:
        binary = None
        with contextlib.suppress(CompileError):
            binary = _compile(nvrtc, name, text, functions, options, native, {})
        binary = binary or compile_device_code(
            text, functions, flags, compile_part, lambda part: compile_part(part, ()).ptx
        )
        output.write_text(json.dumps([base64.b64encode(binary.image).decode(), binary.symbols, binary.ptx]))
        return _inputs(texts, flags)

    # The line information has each header's full path.
    folders = [str(folder.absolute()) for folder in named_folders(flags)]
    key = [_revision(), text, version, *options, *functions, *folders]
    try:
        image, symbols, ptx = json.loads(cached(name, key, ".json", build).path.read_text())
    except CompileError:
        sources.note(_inputs(texts, flags).read)
        raise
    return Binary(base64.b64decode(image), symbols, ptx)


def architectures() -> list[int]:
    """The compute capabilities for which NVRTC makes machine code."""
    nvrtc, count = _load(cuda_headers.release()), c_int()
    _call(nvrtc, "nvrtcGetNumSupportedArchs", byref(count))
    supported = (c_int * count.value)()
    _call(nvrtc, "nvrtcGetSupportedArchs", supported)
    return list(supported)


def _inputs(texts: Collection[str], flags: Sequence[str]) -> Inputs:
    """What NVRTC may have read. It has no option that lists it."""
    lines = [f'#include "{name}"' for name in flag_values(flags, "-include", "--pre-include")]
    lines += [f"#define {macro}" for macro in flag_values(flags, "-D", "--define-macro")]
    libraries = [str(folder) for folder in (device_includes.STAND_INS, *cuda_headers.include_folders())]
    folders = [str(folder) for folder in named_folders(flags)]
    found = header_search.reachable([*texts, "\n".join(lines)], folders, libraries)
    return found.outside(device_includes.STAND_INS)  # `_revision` has them, whichever checkout they are in


@functools.cache
def _revision() -> str:
    """A digest of the files that decide what is compiled and how it is stored, for the cache key."""
    modules = ("nvrtc", "device_code", "device_includes", "declarations", "tokens")
    paths = [Path(__file__).with_name(f"{module}.py") for module in modules]
    paths += sorted(device_includes.STAND_INS.rglob("*.*")) + sorted(INCLUDE.glob("opbench/*.cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@functools.cache
def _load(release: int | None) -> ctypes.CDLL:
    """Load the NVRTC of a major CUDA release: an installation's, else the one on the loader's path."""
    name = f"libnvrtc.so.{release}" if release else "libnvrtc.so"
    paths = (root / "lib" / name for roots in cuda_headers.installations() for root in roots)
    path = next((path for path in paths if path.is_file()), None)
    try:
        # NVRTC opens its builtins by name, and their folder need not be on the loader's path.
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{release}.*") if path else ():
            ctypes.CDLL(str(builtins))
        nvrtc = ctypes.CDLL(str(path or name))
    except OSError as error:
        wheel = "nvidia-cuda-nvrtc-cu12" if release == 12 else "nvidia-cuda-nvrtc"
        raise BuildError(f"NVRTC is missing: install {wheel} ({error})") from error
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    return nvrtc


def _version(nvrtc: ctypes.CDLL) -> str:
    major, minor = c_int(), c_int()
    _call(nvrtc, "nvrtcVersion", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _compile(
    nvrtc: ctypes.CDLL,
    name: str,
    text: str,
    functions: Sequence[str],
    options: Sequence[str],
    native: bool,
    headers: Mapping[str, str],
) -> Binary:
    program = c_void_p()
    _call(
        nvrtc,
        "nvrtcCreateProgram",
        byref(program),
        text.encode(),
        b"kernel.cu",
        len(headers),
        _strings(headers.values()),
        _strings(headers),
    )
    try:
        for function in functions:
            _call(nvrtc, "nvrtcAddNameExpression", program, function.encode())
        if status := nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            log = _fetch(nvrtc, "nvrtcGetProgramLog", program).rstrip(b"\0").strip()
            message = (log or nvrtc.nvrtcGetErrorString(status)).decode(errors="replace")
            raise CompileError(f"{name} did not compile:\n{message}")
        ptx = _fetch(nvrtc, "nvrtcGetPTX", program)
        image = _fetch(nvrtc, "nvrtcGetCUBIN", program) if native else ptx
        symbols = {function: _symbol(nvrtc, program, function) for function in functions}
        return Binary(image, symbols, ptx.rstrip(b"\0").decode(errors="replace"))
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _strings(texts: Collection[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _symbol(nvrtc: ctypes.CDLL, program: c_void_p, function: str) -> str:
    symbol = c_char_p()
    _call(nvrtc, "nvrtcGetLoweredName", program, function.encode(), byref(symbol))
    return ctypes.string_at(symbol).decode()


def _fetch(nvrtc: ctypes.CDLL, getter: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(nvrtc, f"{getter}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(nvrtc, getter, program, buffer)
    return buffer.raw


def _call(nvrtc: ctypes.CDLL, name: str, *args: object) -> None:
    if status := getattr(nvrtc, name)(*args):
        raise BuildError(f"{name} failed with {nvrtc.nvrtcGetErrorString(status).decode()}")
