"""Turn a source file or text into one self-contained text, which is both hashed and compiled."""

import hashlib
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from opbench import sources
from opbench.jit.errors import BuildError

Source = str | os.PathLike[str]
INCLUDE = Path(__file__).parent / "include"
LINE_MARK = re.compile(r'#line (\d+) "(.*)"')

_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_BRANCH_END = re.compile(r"\s*#\s*(elif|else|endif)\b(?!.*(\\\s*$|/\*(?!.*\*/)))")  # all on one line
_FILE_NAME = re.compile(r"[^\n;{}]+\.(cu|cuh|cpp|cc|cxx|c|h|hpp)")


def as_source(source: Source) -> str | Path:
    """A string is source text, unless it is a bare file name such as "kernels/scale.cu"."""
    if isinstance(source, str) and not _FILE_NAME.fullmatch(source):
        return source
    return Path(source).absolute()


def flatten(source: str | Path) -> str:
    """The source with its `#include "..."` files written out. Messages keep their file and line."""
    if isinstance(source, Path):
        return _Flattener().file(source)
    return _Flattener().text(source, "source", Path.cwd())


def write_out(text: str, pattern: re.Pattern[str], folders: Sequence[Path]) -> str:
    """A flattened text with more headers written out: those that `pattern` captures and `folders` hold."""
    return "\n".join(_Flattener().write_out(text.split("\n"), pattern, folders))


class _Flattener:
    def __init__(self) -> None:
        self._open: list[Path] = []
        self._cycles = 0  # includes that were left out, as their file was open
        self._flattened: dict[Path, str] = {}

    def file(self, found: Path) -> str:
        sources.note([found])  # by this path, which may be a link's
        path = found.resolve()
        if path in self._flattened:
            return self._flattened[path]
        if path in self._open:
            self._cycles += 1
            return ""
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise BuildError(f"cannot read {path}: {error.strerror}") from error
        cycles = self._cycles
        self._open.append(path)
        text = self.text(text, path.name, path.parent)
        self._open.pop()
        if cycles == self._cycles:  # or else it depends on which files are open
            self._flattened[path] = text
        return text

    def text(self, text: str, name: str, folder: Path) -> str:
        label = re.sub(r'["\\\n]', "_", name)
        written = text.split("\n")
        lines = [f'#line 1 "{label}"', *("" if _PRAGMA_ONCE.match(line) else line for line in written)]
        lines = self.write_out(lines, _LOCAL_INCLUDE, (folder, INCLUDE))
        if any(map(_PRAGMA_ONCE.match, written)):
            guard = f"OPBENCH_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            lines = [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"]
        return "\n".join(lines) + "\n"

    def write_out(self, lines: list[str], pattern: re.Pattern[str], folders: Sequence[Path]) -> list[str]:
        result, label, number, included = [], "source", 1, False
        for line in lines:
            number += 1  # that of the next line
            if mark := LINE_MARK.match(line):
                label, number = mark[2], int(mark[1])
            elif (include := pattern.match(line)) and (header := _find(include[1], folders)):
                line, included = f'{self.file(header)}\n#line {number} "{label}"', True
            elif included and _BRANCH_END.match(line):  # a false branch skips `#line`, but its lines count
                line += f'\n#line {number} "{label}"'
            result.append(line)
        return result


def named_folders(flags: Sequence[str]) -> list[Path]:
    return [Path(name) for name in flag_values(flags, "-I", "--include-path")]


def flag_values(flags: Sequence[str], short: str, long: str) -> list[str]:
    """The values of an option, whether written as `-Ix`, `-I x` or `--include-path=x`."""
    return [
        flag.removeprefix(short).removeprefix(long).removeprefix("=").strip() or after
        for flag, after in pairwise([*flags, ""])
        if flag.startswith((short, long))
    ]


def _find(header: str, folders: Sequence[Path]) -> Path | None:
    candidates = (folder / header for folder in folders)
    return next((path for path in candidates if path.is_file()), None)
