"""Which headers NVRTC can read, and what stands in for the standard library, which it lacks."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from opbench.jit import cuda_headers
from opbench.jit.source import INCLUDE, named_folders, write_out

STAND_INS = INCLUDE / "opbench/nvrtc"
_C_HEADERS = (
    "assert",
    "float",
    "inttypes",
    "limits",
    "math",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
)
_CPP_HEADERS = (
    "algorithm",
    "array",
    "functional",
    "initializer_list",
    "limits",
    "tuple",
    "type_traits",
    "utility",
)
# A CUDA installation also holds the headers of host libraries, which depend on the host's own.
_DEVICE_HEADER = re.compile(
    r"(cuda|nv|cooperative_groups)/.*|cub/(?!device/|util_allocator).*|curand_(kernel|philox4x32_x)\.h"
    r"|(cuda|cuda_(fp\d+|bf16|pipeline\w*|awbarrier\w*|runtime\w*)|cooperative_groups|mma|cuComplex"
    r"|math_constants|vector_\w+|library_types)\.h"
)
_HOST_HEADER = re.compile(r"(?:torch|ATen|c10|pybind11)/.*|Python\.h")
_USERS_INCLUDE = re.compile(rf'\s*#\s*include\s*["<](?!{_HOST_HEADER.pattern})([^">]+)[">]')
# Headers that source may use without naming them, as torch's and cuBLAS's include them.
_IMPLIED = {
    "cuda_fp16.h": re.compile(r"(__)?half2?|__\w*(2half|half2)\w*"),
    "cuda_bf16.h": re.compile(r"(__)?nv_bfloat162?|__\w*bfloat16\w+|__\w+2bfloat16"),
    "cuda_fp8.h": re.compile(r"__nv_fp8\w+"),
}


def is_readable(header: str, flags: Sequence[str]) -> bool:
    """Whether a header exists and is meant for device code."""
    folders: list[Path] = [] if _HOST_HEADER.fullmatch(header) else named_folders(flags)
    if _DEVICE_HEADER.fullmatch(header):
        folders += cuda_headers.include_folders()
    return any((folder / header).is_file() for folder in folders)


def with_rejected_headers(text: str, log: str, flags: Sequence[str]) -> str:
    """`text` with its headers from `-I` written out, if `log` begins with an error in such a header itself.

    Their host code can then be removed. Otherwise they are left alone, as they may be a large library's.
    """
    folders = named_folders(flags)
    error = re.search(r"^(.+)\(\d+\): (?:catastrophic )?error.*(?:\n.+)*", log, re.MULTILINE)
    if not error or "detected during" in error[0]:  # an instantiation, which the source asked for
        return text
    header = Path(error[1]).resolve()
    is_named = header.is_file() and any(header.is_relative_to(folder.resolve()) for folder in folders)
    return write_out(text, _USERS_INCLUDE, folders) if is_named else text


def stand_ins() -> dict[str, str]:
    """The text of each standard header, for the libraries that include one. `prelude` has the C names."""
    c_names = [spelling for name in _C_HEADERS for spelling in (f"{name}.h", f"c{name}")]
    return {
        **{name: "" if name.endswith(".h") else "#include <opbench_std.h>\n" for name in c_names},
        **dict.fromkeys(_CPP_HEADERS, "#include <opbench_std.h>\n"),
    }


def prelude(words: Collection[str] = (), declared: Collection[str] = ()) -> str:
    """What goes before code that uses `words`, and has its own declarations of the names in `declared`."""
    lines = (STAND_INS / "c.h").read_text().splitlines()
    lines = [line for line in lines if _declared_by(line) not in declared]
    for header, pattern in _IMPLIED.items():
        names = set(filter(pattern.fullmatch, words))
        if names and names.isdisjoint(declared):
            lines.append(f"#include <{header}>")
    if {"c10", "at"} & set(words) and {"Half", "BFloat16"} & set(words) - set(declared):
        lines.append("#include <opbench_torch.h>")
    if "std" in words or "cub" in words:  # first, or CUDA 12's would make INFINITY a double and no constant
        lines.insert(0, "#include <cuda/std/cmath>")
    if "std" in words:
        lines.append("#include <opbench_std.h>")
    return '#line 1 "prelude"\n' + "\n".join(lines) + "\n"


def _declared_by(line: str) -> str | None:
    match = re.match(r"(?:#define|using) (\w+)", line)
    return match[1] if match else None
