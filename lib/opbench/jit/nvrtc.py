"""CUDA source to machine code with NVRTC, behind the build cache. Needs no GPU, driver or toolkit."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opbench.jit import cuda_headers
from opbench.jit.cache import cached
from opbench.jit.errors import BuildError


@dataclass(frozen=True)
class Binary:
    image: bytes  # a cubin, or PTX for a GPU that is newer than NVRTC
    symbols: dict[str, str]  # C++ name -> mangled name


def compile_cuda(
    name: str, text: str, functions: Sequence[str], capability: int, flags: Sequence[str] = ()
) -> Binary:
    """Compile for a compute capability such as 90."""
    nvrtc, version = _load()
    supported = _call(nvrtc.nvrtcGetSupportedArchs)
    native = capability in supported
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

    def build(output: Path) -> None:
        binary = _compile(nvrtc, name, text, functions, options, native)
        output.write_text(json.dumps([base64.b64encode(binary.image).decode(), binary.symbols]))

    key = [text, version, cuda_headers.version(), *options, *functions]
    image, symbols = json.loads(cached(name, key, ".json", build).read_text())
    return Binary(base64.b64decode(image), symbols)


def _load() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # a missing libnvrtc is a RuntimeError
        raise BuildError(
            f"NVRTC is missing: install cuda-bindings and nvidia-cuda-nvrtc ({error})"
        ) from error
    return nvrtc, f"{major}.{minor}"


def _compile(
    nvrtc: Any, name: str, text: str, functions: Sequence[str], options: Sequence[str], native: bool
) -> Binary:
    program = _call(nvrtc.nvrtcCreateProgram, text.encode(), b"kernel.cu", 0, [], [])
    try:
        for function in functions:
            _call(nvrtc.nvrtcAddNameExpression, program, function.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            message = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise BuildError(f"{name} did not compile:\n{message}")
        if native:
            image = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
        else:
            image = _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
        lowered = [_call(nvrtc.nvrtcGetLoweredName, program, function.encode()) for function in functions]
        return Binary(image, {f: symbol.decode() for f, symbol in zip(functions, lowered, strict=True)})
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(get_size: Any, get_bytes: Any, program: Any) -> bytes:
    buffer = bytes(_call(get_size, program) + 1)  # never the one-byte object that CPython shares
    _call(get_bytes, program, buffer)
    return buffer[:-1]


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        raise BuildError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
