"""A digest of a backend's source and version, made without importing or compiling it."""

import functools
import hashlib
import inspect
import linecache
import os
import re
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opbench.dispatch.backend import Backend
from opbench.dispatch.executors import registry
from opbench.dispatch.interface import Op

SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".so", ".ptx")

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t][^\n(]*(?:\([^)]*)?", re.MULTILINE)
_digests: weakref.WeakKeyDictionary[Backend, str] = weakref.WeakKeyDictionary()


def fingerprint(proxy: Op, backend: Backend) -> str:
    """Hash the files of the kernel and the reference, the neighbours that they name, and the version."""
    if backend not in _digests:
        files = [_file_of(function) for function in (proxy._pytorch_fallback, *backend.origins)]
        files += [file for path in backend.sources for file in (sources_under(path) or [path])]
        texts = sorted(map(read, with_dependencies(filter(None, files), _imported_neighbours)))
        _digests[backend] = "".join(hashlib.sha256(text).hexdigest() for text in texts)
    executor = registry.known.get(backend.executor)
    whole = f"{backend.name} {executor.version if executor else ''} {_digests[backend]}"
    return hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:16]


def sources_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in SOURCE_SUFFIXES)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return "".join(linecache.getlines(str(path))).encode(errors="replace")  # a notebook's cell


def _named_files(text: bytes, folder: Path) -> list[Path]:
    """Source files whose names stand in quotes, as in Python strings and #include lines."""
    names = {os.fsdecode(name) for name in re.findall(rb"""["']([\w./ -]{3,200})["']""", text)}
    sources = [name for name in names if name.endswith(SOURCE_SUFFIXES)]
    # `HERE / "csrc" / "kernel.cu"` names a file one folder down.
    return [
        path
        for name in sources
        for path in (folder / name, *folder.glob(f"*/{Path(name).name}"))
        if path.is_file()
    ]


def _file_of(function: Any) -> Path | None:
    while isinstance(function, functools.partial):
        function = function.func
    if function is None:
        return None
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return Path(code.co_filename) if code else None


def with_dependencies(roots: Iterable[Path], imported: Callable[[Path, bytes], Iterable[Path]]) -> set[Path]:
    """`roots`, the files that they name or that `imported(file, text)` gives, and so on from those."""
    found: set[Path] = set()
    waiting = list(roots)
    while waiting:
        path = waiting.pop()
        path = path.resolve() if path.exists() else path
        if path in found:
            continue
        found.add(path)
        text = read(path) if path.suffix != ".so" else b""
        waiting += [*_named_files(text, path.parent), *imported(path, text)]
    return found


def _imported_neighbours(path: Path, text: bytes) -> Iterable[Path]:
    words = {word.decode() for line in _IMPORT.findall(text) for word in re.findall(rb"\w{1,200}", line)}
    return filter(Path.is_file, (path.parent / f"{word}.py" for word in words))
