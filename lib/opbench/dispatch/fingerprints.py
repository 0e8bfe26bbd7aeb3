"""A backend's fingerprint as tuning tables of format 1 hold it, and the runs that they were made from.

It guesses a backend's files from their text. Only this can judge such entries, so it must not change.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from opbench.dispatch import sources
from opbench.dispatch.backend import Backend
from opbench.dispatch.interface import Op
from opbench.sources.source import SOURCE_SUFFIXES, read

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t][^\n(]*(?:\([^)]*)?", re.MULTILINE)


def fingerprint(proxy: Op, backend: Backend) -> str:
    """Hash the files of the kernel and the reference, the neighbours that they name, and the version."""
    files = [*sources.files_by_role(proxy, backend).values(), *sources.declared_files(backend)]
    digests = "".join(hashlib.sha256(text).hexdigest() for text in sorted(map(read, _with_neighbours(files))))
    whole = f"{backend.name} {sources.executor_version(backend)} {digests}"
    return hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:16]


def _with_neighbours(roots: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    waiting = list(roots)
    while waiting:
        path = waiting.pop()
        path = path.resolve() if path.exists() else path
        if path in found:
            continue
        found.add(path)
        text = read(path) if path.suffix != ".so" else b""
        words = {word.decode() for line in _IMPORT.findall(text) for word in re.findall(rb"\w{1,200}", line)}
        modules = (path.parent / f"{word}.py" for word in words)
        waiting += [*_named_files(text, path.parent), *filter(Path.is_file, modules)]
    return found


def _named_files(text: bytes, folder: Path) -> list[Path]:
    """Source files whose names stand in quotes, in this folder or one down."""
    names = {os.fsdecode(name) for name in re.findall(rb"""["']([\w./ -]{3,200})["']""", text)}
    return [
        path
        for name in names
        if name.endswith(SOURCE_SUFFIXES)
        for path in (folder / name, *folder.glob(f"*/{Path(name).name}"))
        if path.is_file()
    ]
