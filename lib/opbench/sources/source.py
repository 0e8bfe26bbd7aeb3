"""One thing that code depends on, as run folders and tuning tables store it."""

import hashlib
import json
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

FILE, CELL, PACKAGE, EXECUTOR = "file", "cell", "package", "executor"
SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".so", ".ptx")


@dataclass(frozen=True, order=True)
class Source:
    kind: str
    name: str  # a file's path; for a cell, a function that it defines
    version: str  # for a file or a cell, its digest
    module: str = ""  # the name by which a file was imported
    folder: str = ""  # the one that it was imported from, unless that is on Python's own path
    role: str = ""  # for a file that holds the reference or a registered function: which

    def as_json(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if value or name == "version"}

    def with_tilde(self) -> "Source":
        """With `~` for the home folder, as suits a file that is shared. `from_json` expands it."""
        home = re.compile(f"^{re.escape(_expanded('~'))}(?=/|$)")
        return replace(self, name=home.sub("~", self.name), folder=self.folder and home.sub("~", self.folder))

    @classmethod
    def from_json(cls, item: Any) -> "Source":
        """Raises TypeError for anything that `as_json` does not give. Further keys are left out."""
        if not isinstance(item, dict):
            raise TypeError(f"a source is a mapping, not {item!r}")
        values = {field.name: item[field.name] for field in fields(cls) if field.name in item}
        if not all(isinstance(value, str) for value in values.values()):
            raise TypeError(f"a source holds only text, unlike {item!r}")
        return cls(
            **values | {name: _expanded(values[name]) for name in ("name", "folder") if name in values}
        )


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown user


def dumps(sources: Iterable[Source]) -> str:
    return json.dumps([source.with_tilde().as_json() for source in sorted(sources)])


def loads(text: str) -> list[Source]:
    return list(map(Source.from_json, json.loads(text)))


def fingerprint(backend: str, sources: Iterable[Source]) -> str:
    """One digest of a backend's sources, which does not depend on where its files lie."""
    words = {(each.role, "" if each.kind == FILE else each.name, each.version) for each in sources}
    return hashlib.sha256(json.dumps([backend, sorted(words)]).encode()).hexdigest()[:16]


def digest(*paths: Path) -> str:
    total = hashlib.sha256()
    for path in paths:
        total.update(hashlib.sha256(read(path)).digest())
    return total.hexdigest()[:16]


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return "".join(linecache.getlines(str(path))).encode(errors="replace")  # a notebook's cell


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises inside another user's folder


def sources_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in SOURCE_SUFFIXES)
