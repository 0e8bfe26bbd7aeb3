"""Read C++ symbols: the names and parameters of kernels, and the CUDA functions that have no stand-in."""

import ctypes
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opbench.virtual.extensions import toolchain

_OF_NVIDIA = re.compile(r"cu[a-z]*[A-Z]|nccl[A-Z]|nvrtc[A-Z]|nvml[A-Z]|__cuda")
_OF_TORCH_CUDA = re.compile(r"(_ZNK?(2at|3c10|5torch)|aoti_torch_|torch_).*(?i:cuda|cublas|cudnn|cusparse)")
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::|_GLOBAL__N_\w*::")


def demangled(symbol: str) -> str:
    demangle, free = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], ctypes.CDLL(None).free
    demangle.restype = ctypes.c_void_p
    if not symbol.startswith("_Z") or not (text := demangle(symbol.encode(), None, None, None)):
        return symbol
    try:
        return _ANONYMOUS.sub("", ctypes.string_at(text).decode())
    finally:
        free(ctypes.c_void_p(text))


def signature(symbol: str) -> tuple[str, list[str]]:
    """A function's name, with its template arguments, and the types of its parameters if it is mangled."""
    text = demangled(symbol)
    openings = [index for index, character in _outermost(text) if character == "("]
    if not openings:
        return text, []
    types = _split(text[openings[-1] + 1 : text.rindex(")")])
    return text[: openings[-1]].removeprefix("void "), types


def parameter_names(kernel: str, count: int, texts: Iterable[str]) -> list[str]:
    """The names of a kernel's `count` parameters, if its definitions in `texts` agree. Else empty texts."""
    bare = re.escape(kernel.partition("<")[0].rpartition("::")[2])
    found = set()
    for text in (text for text in texts if "__global__" in text):
        code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL)
        for listed in re.findall(rf"__global__[^;{{}}]*?\b{bare}\s*\(([^;{{}}]*)\)\s*{{", code):
            declarations = [re.sub(r"\[.*|=.*", "", part, flags=re.DOTALL) for part in _split(listed)]
            names = [re.search(r"(?<=[\s*&>])\w+(?=\s*$)", declaration) for declaration in declarations]
            found.add(tuple(name[0] if name else "" for name in names))
    fitting = [names for names in found if len(names) == count]
    return list(fitting[0]) if len(fitting) == 1 else [""] * count


def refusing_stubs(objects: Sequence[Path]) -> str:
    """C++ that defines each CUDA function that `objects` use and lack, so that a call of it is a skip.

    Any other symbol stays undefined, and fails the load as it would on a card.
    """
    listing = toolchain.run(["nm", "--extern-only", "--portability", *map(str, objects)])
    entries = re.findall(r"^(\S+) (\w)\b", listing, re.MULTILINE)
    missing = {name for name, kind in entries if kind == "U"} - {
        name for name, kind in entries if kind != "U"
    }
    lines = ['extern "C" int opbench_unimplemented(const char*);']
    for index, name in enumerate(sorted(filter(_is_of_cuda, missing))):
        readable = json.dumps(signature(name)[0].removesuffix("_v2"))
        lines += [f'int stub_{index}() asm("{name}");']
        lines += [f"int stub_{index}() {{ return opbench_unimplemented({readable}); }}"]
    return "\n".join(lines) + "\n"


def _is_of_cuda(symbol: str) -> bool:
    if _OF_TORCH_CUDA.match(symbol):
        return not hasattr(_torch_cpu(), symbol)
    return bool(_OF_NVIDIA.match(symbol))


@functools.cache
def _torch_cpu() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.TORCH / "lib" / "libtorch_cpu.so"))


def _split(listed: str) -> list[str]:
    commas = [index for index, character in _outermost(listed) if character == ","]
    parts = [
        listed[start + 1 : stop] for start, stop in zip([-1, *commas], [*commas, len(listed)], strict=True)
    ]
    return [part.strip() for part in parts if part.strip()]


def _outermost(text: str) -> Iterator[tuple[int, str]]:
    """The characters that no brackets enclose, with their indices."""
    depth = 0
    for index, character in enumerate(text):
        depth -= character in ")>]}"
        if depth == 0:
            yield index, character
        depth += character in "(<[{"
