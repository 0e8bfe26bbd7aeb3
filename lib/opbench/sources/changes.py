"""Hold recorded sources against what would be loaded now. Nothing is imported or compiled."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from opbench.sources import places
from opbench.sources.record import file_of_module
from opbench.sources.source import FILE, PACKAGE, Source, digest, is_file


def in_place(recorded: Sequence[Source]) -> list[str]:
    """What differs, of sources that must still lie where they did. Python's own path may lead elsewhere."""
    found = []
    for source in recorded:
        if source.kind == PACKAGE:
            folders = [source.folder] if source.folder else places.SEARCH_PATH
            if (now := _version(source.name, folders)) != source.version:
                found.append(_of_package(source, now))
            continue
        searched = places.SEARCH_PATH if source.module and not source.folder else []
        candidates = [Path(folder, _below_root(source)) for folder in searched]
        path = next(filter(is_file, candidates), Path(source.name))
        if not is_file(path) or digest(path) != source.version:
            found.append(str(path))
    return list(dict.fromkeys(found))


def anywhere(recorded: Sequence[Source], roles: Mapping[str, Path]) -> Iterator[str]:
    """What differs, of sources that may have moved with their checkout. `roles` has the files known now."""
    files = [source for source in recorded if source.kind == FILE]
    moved: dict[Path, Path] = {}  # folders, then and now
    # Those whose place is certain come first, and show where the rest went.
    for source in sorted(
        files, key=lambda each: (not each.role, each.module not in sys.modules, not each.module)
    ):
        if not (path := roles.get(source.role) or _present_path(source, moved)):
            continue
        moved.setdefault(Path(source.name).parent, path.parent)
        if not (source.role or is_file(path)):
            yield f"{path} is gone"
        elif digest(path) != source.version:
            yield f"{path} has changed"
    for source in recorded:
        if source.kind == PACKAGE:
            added = [*map(str, _beside(Path(source.folder), moved)), source.folder] if source.folder else []
            # The loader may not have run yet, which adds the package's folder to the path.
            folders = [*added[:1], *sys.path, *added[1:]]
            if (now := _version(source.name, folders)) != source.version:
                yield _of_package(source, now)


def _present_path(source: Source, moved: Mapping[Path, Path]) -> Path | None:
    """Where the file is, or should be. None if its folder is not found either: only its loader knows."""
    expected = [*list(_beside(Path(source.name), moved))[:1], Path(source.name)]
    in_a_folder = (path for path in expected if os.path.isdir(path.parent))  # noqa: PTH112
    return next(filter(is_file, _candidates(source, moved)), None) or next(in_a_folder, None)


def _candidates(source: Source, moved: Mapping[Path, Path]) -> Iterator[Path]:
    if loaded := file_of_module(sys.modules.get(source.module)):
        yield Path(loaded)
    if not source.folder:
        yield from _importable(source)
    yield from _beside(Path(source.name), moved)
    yield from _importable(source)


def _beside(path: Path, moved: Mapping[Path, Path]) -> Iterator[Path]:
    """Where `path` is if it moved with one of these folders, the nearest of them first."""
    steps = {before: os.path.relpath(path, before) for before in moved if before.is_absolute()}
    for before in sorted(steps, key=lambda before: (steps[before].count(".."), len(steps[before]))):
        yield Path(os.path.normpath(moved[before] / steps[before]))


def _importable(source: Source) -> Iterator[Path]:
    with contextlib.suppress(ImportError, ValueError):
        # Only the top-level name is looked up, since a dotted one would import its parents.
        if source.module and (spec := importlib.util.find_spec(source.module.partition(".")[0])):
            for folder in spec.submodule_search_locations or ():
                yield Path(folder, *_below_root(source).parts[1:])
            if spec.origin and "." not in source.module:
                yield Path(spec.origin)


def _below_root(source: Source) -> Path:
    path = Path(source.name)
    return path.relative_to(places.root_of(path, source.module))


def _version(package: str, folders: list[str]) -> str | None:
    if package == "torch" and package in sys.modules:  # which may lie in no distribution
        return str(sys.modules[package].__version__)
    return next((each.version for each in metadata.distributions(name=package, path=folders)), None)


def _of_package(source: Source, now: str | None) -> str:
    return f"{source.name} was {source.version}, is {now or 'not installed'}"
