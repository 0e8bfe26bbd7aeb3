"""Turn a source file or text into one self-contained text, which is both hashed and compiled."""

import hashlib
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from opbench.jit.errors import BuildError

Source = str | os.PathLike[str]
INCLUDE = Path(__file__).parent / "include"

_HEADERS = ("", ".h", ".hpp", ".hh", ".hxx", ".cuh", ".inl", ".inc")
_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_FILE_NAME = re.compile(r"[^\n;{}]+\.(cu|cuh|cpp|cc|cxx|c|h|hpp)")


def as_source(source: Source) -> str | Path:
    """A string is source text, unless it is a bare file name such as "kernels/scale.cu"."""
    if isinstance(source, str) and not _FILE_NAME.fullmatch(source):
        return source
    return Path(source).absolute()


def flatten(source: str | Path) -> str:
    """The source with its `#include "..."` files written out. Messages keep their file and line."""
    if isinstance(source, Path):
        return _flatten_file(source.resolve(), ())
    return _flatten(source, "source", Path.cwd(), ())


def _flatten_file(path: Path, parents: tuple[Path, ...]) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from error
    return _flatten(text, path.name, path.parent, (*parents, path))


def _flatten(text: str, name: str, folder: Path, parents: tuple[Path, ...]) -> str:
    label = re.sub(r'["\\\n]', "_", name)
    lines, once = [f'#line 1 "{label}"'], False
    for number, line in enumerate(text.split("\n"), start=1):
        if _PRAGMA_ONCE.match(line):
            line, once = "", True
        elif (include := _LOCAL_INCLUDE.match(line)) and (header := _find(include[1], folder)):
            body = "" if header in parents else _flatten_file(header, parents)
            line = f'{body}\n#line {number + 1} "{label}"'
        lines.append(line)
    if once:
        guard = f"OPBENCH_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        lines = [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"]
    return "\n".join(lines) + "\n"


def include_stamp(flags: Sequence[str]) -> str:
    """A comment that changes with any header in the folders of `-I`, and so changes a build's key.

    These are not written out: such a folder may hold a library of thousands.
    """
    named = [
        after if flag == "-I" else flag[2:] for flag, after in pairwise([*flags, ""]) if flag[:2] == "-I"
    ]
    headers = [path for name in named for path in sorted(Path(name).rglob("*")) if path.suffix in _HEADERS]
    states = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in headers if path.is_file()]
    return f"// headers {hashlib.sha256(repr(states).encode()).hexdigest()}\n" if states else ""


def _find(header: str, folder: Path) -> Path | None:
    candidates = (folder / header, INCLUDE / header)
    return next((path.resolve() for path in candidates if path.is_file()), None)
