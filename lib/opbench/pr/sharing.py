"""The files that an op really used and that git does not give each side: shared ones, and missing ones."""

import ast
import contextlib
import filecmp
import functools
import json
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from opbench.jit.cache import cache_folder
from opbench.pr import git
from opbench.report.pr.outcome import HARMLESS, Shared, SharedKind
from opbench.sources.places import Place, package_of, place_of
from opbench.sources.source import FILE, PACKAGE, Source
from opbench.targets.checkout import Checkout
from opbench.text import listed

_OF_A_VERSION = re.compile(
    r"_*((short_|full_)?version(_tuple|_info)?|commit(_id|_hash)?|revision|git_\w+)_*|__all__|TYPE_CHECKING",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class OutsideGit:
    """Why an op's failure at the base may say nothing of the base."""

    shared: list[str] = field(default_factory=list)  # both sides ran these
    missing: list[str] = field(default_factory=list)  # the working tree ran these, and the base has none


@dataclass
class Sharing:
    """Sorts what the workers of both sides have recorded so far."""

    base: Checkout
    head: Checkout
    copies: Mapping[Path, int]  # the base's files that came from the working tree, with their times of change
    unchanged: Collection[Path]  # the user vouches for these

    def of(self, head_source: str | None, base_source: str | None) -> OutsideGit:
        shared = [name for name, kind in self._shared(base_source).items() if kind not in HARMLESS]
        return OutsideGit(shared, self._missing(head_source))

    def for_report(self, base_sources: Mapping[str, str | None]) -> list[Shared]:
        """The shared files of these ops, grouped by their kind and by the ops that use them."""
        users: dict[tuple[SharedKind, str], list[str]] = {}
        for op, source in base_sources.items():
            for name, kind in self._shared(source).items():
                users.setdefault((kind, name), []).append(op)
        groups: dict[tuple[SharedKind, tuple[str, ...]], list[str]] = {}
        for (kind, name), ops in users.items():
            groups.setdefault((kind, tuple(ops)), []).append(name)
        return [Shared(kind.value, names, list(ops)) for (kind, ops), names in groups.items()]

    def notes(self, head_sources: Collection[str | None], has_build: bool) -> Iterator[str]:
        """A note on the ignored files that the working tree used and the base lacks."""
        missing = sorted({name for source in head_sources for name in self._missing(source)})
        if ignored := git.ignored(self.base.repository, missing):
            advice = "" if has_build else " Give --build the command that makes them."
            names = listed(ignored, 3)
            yield f"The base lacks files that git ignores and the working tree uses: {names}.{advice}"

    def _shared(self, base_source: str | None) -> dict[str, SharedKind]:
        found = {}
        for used in self.base.sources_used(base_source):
            if used.kind == PACKAGE and (folder := self._own_packages.get(_normal(used.name))):
                found[used.name] = SharedKind.VOUCHED if self._is_vouched(folder) else SharedKind.INSTALLED
            elif used.kind == FILE and (origin := self._origin(used)):
                path, kind = origin
                kind = SharedKind.VOUCHED if self._is_vouched(path) else kind
                found[self._name(path)] = SharedKind.VERSION if _holds_only_a_version(path) else kind
        return found

    def _origin(self, used: Source) -> tuple[Path, SharedKind] | None:
        """Where a file that the base used comes from, unless it is the base's own or a dependency's."""
        base, path = self.base, Path(used.name).resolve()
        if path.is_relative_to(base.root):
            original = base.repository / path.relative_to(base.root)
            return (original, SharedKind.IGNORED) if self._is_copy(path) else None
        if base.holds(path):
            twin = base.twin(path)
            is_same = twin.is_file() and path.is_file() and filecmp.cmp(twin, path, shallow=False)
            return None if is_same and not self._is_copy(twin) else (path, SharedKind.WORKING_TREE)
        if path.is_relative_to(base.root.parent) or _is_of_the_machine(path) or package_of(path, used.module):
            return None
        return path, SharedKind.OUTSIDE

    def _is_copy(self, path: Path) -> bool:
        """Not once the base's own code has written it anew."""
        return path in self.copies and path.exists() and path.stat().st_mtime_ns == self.copies[path]

    def _missing(self, head_source: str | None) -> list[str]:
        used = (
            Path(each.name).resolve() for each in self.head.sources_used(head_source) if each.kind == FILE
        )
        absent = [path for path in used if self.base.holds(path) and not self.base.twin(path).exists()]
        names = dict.fromkeys(self._name(path) for path in absent if not self._is_vouched(path))
        return [name for name in names if name not in self._tracked]

    def _is_vouched(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.unchanged))

    def _name(self, path: Path) -> str:
        """From the repository's root where that is near, since the reader is on another machine."""
        repository = self.base.repository
        return os.path.relpath(path, repository) if path.is_relative_to(repository.parent) else str(path)

    @functools.cached_property
    def _tracked(self) -> set[str]:
        """Without the submodules' files."""
        return set(git.git(self.base.repository, "ls-files", "-z").split("\0"))

    @functools.cached_property
    def _own_packages(self) -> dict[str, Path]:
        """The folder of each distribution that was installed from this repository, or that it builds."""
        repository, found = self.base.repository, {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
            found[_normal(project["name"])] = repository
        for distribution in metadata.distributions():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                address = urlsplit(json.loads(distribution.read_text("direct_url.json") or "")["url"])
                if address.scheme == "file" and self.base.holds(folder := Path(unquote(address.path))):
                    found[_normal(distribution.name)] = folder.resolve()
        return found


def _is_of_the_machine(path: Path) -> bool:
    """Whether this file belongs to the environment, a compiler or the build cache."""
    return place_of(str(path)) is not Place.LOCAL or any(map(path.is_relative_to, _folders_of_the_machine()))


@functools.cache
def _folders_of_the_machine() -> list[Path]:
    """On a cluster, the compilers lie outside the system's folders."""
    roots = [sys.prefix, *filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")))]
    programs = [*os.environ.get("CXX", "").split(), "g++", "clang++", "nvcc"]
    roots += [str(Path(found).resolve().parent.parent) for found in filter(None, map(shutil.which, programs))]
    folders = [Path(root, name) for root in roots for name in ("include", "lib", "lib64", "libexec")]
    return [folder.resolve() for folder in (*folders, cache_folder())]


def _normal(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _holds_only_a_version(path: Path) -> bool:
    """Whether this module only names a version, as those that setuptools-scm and its like write."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
    except (OSError, SyntaxError, ValueError):
        return False
    names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    has_code = any(
        isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Call, ast.Import, ast.Raise)) for node in nodes
    )
    is_plain = not has_code and modules <= {"typing", "__future__"}
    return is_plain and bool(names) and all(map(_OF_A_VERSION.fullmatch, names))
