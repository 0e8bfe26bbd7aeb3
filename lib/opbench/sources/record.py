"""What this process has loaded: each file's digest at that moment, and who asked for it.

A file is asked for by a module's body, by the functions on the stack, and by the backend or kernel on whose
behalf they run. So one backend's files can be told from those of another in the same process.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from opbench.sources import places
from opbench.sources.journal import SourceJournal
from opbench.sources.places import COUNTED, Place, place_of
from opbench.sources.source import FILE, Source, digest, is_file

Function = tuple[str, int, str]  # its file, line and name

# Beyond these on a worker's stack lies the script that asked for a timing, which loaded nothing.
_ENGINES = tuple(str(Path(__file__).parents[1] / name) for name in ("process", "timing", "validation"))

digests: dict[str, str] = {}  # by path. Empty for an installed file, which its package's version stands for
modules: dict[str, str] = {}  # by path: the name that it was imported by
by_module: dict[str, set[str]] = {}  # only those whose bodies were watched
by_function: dict[Function, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))  # by backend's id
by_owner: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
generated: set[str] = set()  # files and folders that this process made: the code that wrote them counts
journal: SourceJournal | None = None

_owners: list[Any] = []


class _Thread(threading.local):
    is_recording = False


thread = _Thread()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Keep the record's own reading of files out of it."""
    before, thread.is_recording = thread.is_recording, True
    try:
        yield
    finally:
        thread.is_recording = before


@contextlib.contextmanager
def on_behalf_of(owner: Any) -> Iterator[None]:
    """Count what the block loads towards `owner`, a backend or a kernel."""
    _owners.append(owner)
    try:
        yield
    finally:
        _owners.remove(owner)


def note(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Record the files that a build read. Call it whenever the build is made, or found in a cache."""
    with recording():
        attribute([file for file in map(absolute, paths) if add(file)], sys._getframe(1))


def absolute(path: str | bytes | os.PathLike[str]) -> str:
    """Links are kept where possible, since one may be pointed at other code."""
    file = os.fsdecode(path)
    return os.path.realpath(file) if ".." in file else os.path.abspath(file)  # noqa: PTH100


def add(file: str, module: str = "", *, is_read_now: bool = True) -> bool:
    """Record a file, unless it is nobody's source. Returns whether it counts."""
    if (place := place_of(file)) not in COUNTED:
        return False
    if file in digests and not is_read_now and (not module or file in modules):
        return True
    path = Path(file)
    if not is_file(path) or not generated.isdisjoint(map(str, (path, *path.parents))):
        return False
    if module:
        modules.setdefault(file, module)
    if is_read_now or file not in digests:
        digests[file] = "" if place is Place.INSTALLED else digest(path)
    if journal and place is not Place.BUILT_IN:  # a run has one digest for all of opbench
        for source in describe(file):
            journal.add(source)
    return True


def named_by_import(module: str, members: Iterable[str]) -> list[str]:
    """The modules that `from module import members` takes something from."""
    names = [f"{module}.{member}" for member in members]
    return list({name if name in sys.modules else module for name in names}) or [module]


def add_modules(names: Iterable[str]) -> list[str]:
    """Record those of these modules that are loaded. Returns the files that count."""
    files = {name: file_of_module(sys.modules.get(name)) for name in names}
    return [file for name, file in files.items() if file and add(file, name, is_read_now=False)]


def file_of_module(module: Any) -> str:
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy module stays unloaded
    except AttributeError:
        return ""
    return absolute(file) if isinstance(file, str) else ""


def describe(file: str, *, by_content: bool = False) -> list[Source]:
    """What stands for a recorded file: its digest, its package's version, or both."""
    path, module, place = Path(file), modules.get(file, ""), place_of(file)
    package = None if place is Place.BUILT_IN else places.package_of(path, module)
    if package and place is Place.INSTALLED and not by_content:
        return [package]
    folder = places.unless_on_path(places.root_of(path, module)) if module else ""
    own = Source(FILE, file, digests.get(file) or digest(path), module, folder)
    return [own, package] if package else [own]


def attribute(files: list[str], frame: FrameType | None) -> None:
    """Note that the code running in `frame` asked for these files."""
    if not files:
        return
    for owner in _owners:
        by_owner.setdefault(owner, set()).update(files)
    while frame and not frame.f_code.co_filename.startswith(_ENGINES):
        code = frame.f_code
        place = place_of(code.co_filename)
        if code.co_name == "<module>" and (asked := by_module.get(absolute(code.co_filename))) is not None:
            asked.update(files)
            return
        if place in (Place.LOCAL, Place.INSTALLED):
            by_function[function_of(code)][id(_owners[0]) if _owners else 0].update(files)
        frame = frame.f_back


def function_of(code: CodeType) -> Function:
    return code.co_filename, code.co_firstlineno, code.co_name
