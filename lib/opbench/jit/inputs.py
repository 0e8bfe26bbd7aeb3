"""The files that a build depends on, and whether they are still as they were.

Paths stay as the compiler wrote them, so that each check follows links, and the working directory, anew.
"""

import functools
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_SECOND = 10**9
_SETTLED = 2 * _SECOND  # a file that changed more recently could change again and keep its times

Stamp = list[int] | None


@dataclass(frozen=True)
class Inputs:
    read: set[str] = field(default_factory=set)  # their content counts
    sought: set[str] = field(default_factory=set)  # where the compiler may have looked: their presence counts
    is_complete: bool = True  # False if the compiler would not say

    def __or__(self, other: "Inputs") -> "Inputs":
        complete = self.is_complete and other.is_complete
        return Inputs(self.read | other.read, self.sought | other.sought, complete)

    def outside(self, folder: Path) -> "Inputs":
        prefixes = f"{folder}/", f"{folder.resolve()}/"
        read, sought = ({p for p in each if not p.startswith(prefixes)} for each in (self.read, self.sought))
        return Inputs(read, sought, self.is_complete)


class State(NamedTuple):
    """A file as it was read, or a folder as it was searched."""

    path: str
    names: str  # for a folder, those sought in it, joined by "/"
    content: str  # a file's digest, or a letter for what each name is. Empty for a missing file
    stamp: Stamp  # while it is the same, so is the content


def states_of(inputs: Inputs) -> list[State]:
    places = [(path, "") for path in sorted(inputs.read)]
    places += sorted((folder, "/".join(sorted(names))) for folder, names in _by_folder(inputs.sought).items())
    return [_state(path, names, _stamp(path)) for path, names in places]


def confirmed(states: Sequence[State]) -> list[State] | None:
    """The same states with their present stamps, or None if any content differs."""
    present = []
    for state in states:
        stamp = _stamp(state.path)
        same = state if stamp and stamp == state.stamp else _state(state.path, state.names, stamp)
        if same.content != state.content:
            return None
        present.append(same)
    return present


def files_in(states: Iterable[State]) -> list[str]:
    return [state.path for state in states if not state.names]


def changed_since(start: int, states: Sequence[State]) -> bool:
    """Whether any file was written, moved or deleted, or a link to it changed, after `start` in ns."""
    paths = set(files_in(states))
    for folder, names, kinds, _ in states:
        if names:
            found = zip(names.split("/"), kinds, strict=True)
            paths.update(f"{folder}/{name}" for name, kind in found if kind == "f")
    parents = {parent for folder in {Path(path).parent for path in paths} for parent in _and_parents(folder)}
    try:
        times = [status(path).st_ctime_ns for path in paths for status in (os.stat, os.lstat)]
        times += [parent.lstat().st_ctime_ns for parent in parents if parent.is_symlink()]
    except OSError:
        return True
    now = time.time_ns()  # a later time comes from another clock
    # Some file systems keep whole seconds.
    return any(start < (each if each % _SECOND else each + _SECOND) and each <= now for each in times)


def _and_parents(folder: Path) -> list[Path]:
    return [folder, *folder.parents]


def _by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """Each path as a name in the nearest folder that exists, so that a check needs one `stat` a folder."""
    names, is_folder = defaultdict(set), functools.cache(os.path.isdir)
    for path in paths:
        folder, name = os.path.split(path)
        while folder and not is_folder(folder):
            folder, name = os.path.split(folder)
        if name:
            names[folder or "."].add(name)
    return names


def _stamp(path: str) -> Stamp:
    """It has the time of the last change of status, which no program can set back."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path would take twice as long
    except OSError:
        return None
    if time.time_ns() - status.st_ctime_ns < _SETTLED:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _state(path: str, names: str, stamp: Stamp) -> State:
    if names:
        content = "".join(_kind(f"{path}/{name}") for name in names.split("/"))
    else:
        content = _settled_digest(path, *stamp) if stamp else digest(path)
    return State(path, names, content, stamp)


def _kind(path: str) -> str:
    if not os.access(path, os.F_OK):
        return "-"
    return "d" if Path(path).is_dir() else "f"


def digest(path: str | Path) -> str:
    """Of a file's content. Empty if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return ""


@functools.cache
def _settled_digest(path: str, *stamp: int) -> str:
    return digest(path)
