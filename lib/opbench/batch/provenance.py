"""Which code a run measured: its commit, and a digest of every source file that bears on its rows."""

import ast
import functools
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from opbench.dispatch.fingerprints import read, sources_under, with_dependencies
from opbench.params import bundled
from opbench.targets.sources import Source, is_file

_INSTALLED = ("site-packages", "dist-packages")


def commit(folder: Path) -> dict[str, Any]:
    """The git commit that `folder` is checked out at. Remotes are not recorded."""
    head = _git(folder, "rev-parse", "HEAD")
    changes = _git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    branch = _git(folder, "branch", "--show-current")
    return {"commit": head or None, "branch": branch or None, "dirty": bool(changes)}


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def digests(params: Mapping[str, Any]) -> dict[str, str]:
    """Name -> digest, for opbench itself and for each of the user's files."""
    own = [*sources_under(bundled.PACKAGE), *sorted(bundled.folder("notebooks").glob("*.ipynb"))]
    roots = [path for source in params["ops"] for path in _files_of_target(source)]
    files = [*_with_local_code(roots), *(Path(entry["path"]) for entry in params.get("notebooks", []))]
    return {"opbench": _digest(own)} | {str(path): _digest([path]) for path in files if path not in own}


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def _digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        total.update(hashlib.sha256(read(path)).digest())
    return total.hexdigest()[:16]


def _files_of_target(source: str) -> list[Path]:
    parsed = Source.parse(source)
    if is_file(parsed.place) or ":" not in source:
        return parsed.files
    return [*_files_of_module(parsed.place, [*sys.path, str(Path.cwd())]), *parsed.files]


def _files_of_module(name: str, search: list[str]) -> list[Path]:
    """The module's file, or all of its top package. Imports nothing."""
    spec = PathFinder.find_spec(name.partition(".")[0], search)
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [path for folder in spec.submodule_search_locations for path in sources_under(Path(folder))]
    return [Path(spec.origin)] if spec.origin else []


def _with_local_code(roots: list[Path]) -> list[Path]:
    """`roots`, the modules that they import but are not installed, and the files that they name."""
    stdlib = str(Path(os.__file__).parent)
    local = [path for path in sys.path if not path.startswith(stdlib) and Path(path).name not in _INSTALLED]
    files_of = functools.cache(lambda name, folder: _files_of_module(name, [str(folder), *local]))

    def imported(path: Path, text: bytes) -> list[Path]:
        names = set(_imports(text)) - {"opbench"} if path.suffix == ".py" else set()
        return [file for name in names for file in files_of(name, path.parent)]

    return sorted(with_dependencies(roots, imported))


def _imports(text: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
