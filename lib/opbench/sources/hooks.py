"""Watch a job's or a worker's process for the code that it loads. A training job is never watched.

An audit hook sees each file that is run, opened or linked. It does not see the import of a module that is
already loaded, so the two functions that import are wrapped as well.
"""

import builtins
import contextlib
import functools
import importlib
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from opbench._compat import watching
from opbench.sources import record
from opbench.sources.journal import SourceJournal
from opbench.sources.places import Place, place_of
from opbench.sources.source import SOURCE_SUFFIXES

VARIABLE = "OPBENCH_SOURCES"  # the journal of the job that this process works for

_SUFFIXES = (*SOURCE_SUFFIXES, ".cxx", ".hh", ".hxx", ".inl", ".inc", ".tpp", ".cubin", ".fatbin", ".jinja")
# The parts of opbench that load code for the user.
_LOADERS = tuple(
    str(Path(__file__).parents[1] / name)
    for name in ("targets", "dispatch/external.py", "dispatch/executors")
)
_QUOTING = ("linecache.py", "tokenize.py")  # they read source to show it

_plain_import: Callable[..., Any] = builtins.__import__
_is_watching, _counts_main = False, True


def watch(*, counts_main: bool = True) -> None:
    """Record from now on what this process loads, and in a job also write it to the job's journal.

    Without `counts_main`, the imports of `__main__` are left out: it is one of opbench's own notebooks.
    """
    global _is_watching, _counts_main, _plain_import
    with record.recording():
        record.journal = SourceJournal(Path(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None
    if _is_watching:
        return
    _is_watching, _counts_main, _plain_import = True, counts_main, builtins.__import__
    builtins.__import__ = _import
    importlib.import_module = _watched(importlib.import_module)
    sys.addaudithook(_audit)
    watching.hide_from_dynamo(_audit, _import, importlib.import_module)
    watching.around_extension_builds(_extension_build)


@contextlib.contextmanager
def at_full_speed() -> Iterator[None]:
    """Let import statements run unwrapped while a kernel is timed. New files are still seen."""
    if builtins.__import__ is not _import:
        yield
        return
    builtins.__import__ = _plain_import
    try:
        yield
    finally:
        builtins.__import__ = _import


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    module = _plain_import(name, globals, locals, fromlist, level)
    if not record.thread.is_recording and (frame := sys._getframe().f_back) and _counts(frame):
        with record.recording():
            whole = getattr(module, "__name__", name) if level else name
            _imported(record.named_by_import(whole, fromlist or ()), frame)
    return module


def _watched(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def import_module(name: str, package: str | None = None) -> Any:
        module = plain(name, package)
        if not record.thread.is_recording:
            with record.recording():
                frame = _asker(sys._getframe())[0]
                if frame and (_counts(frame) or _is_loader(frame)):
                    _imported([getattr(module, "__name__", name) if name.startswith(".") else name], frame)
        return module

    return import_module


def _imported(names: Sequence[str], frame: FrameType) -> None:
    record.attribute(record.add_modules(names), frame)


def _counts(frame: FrameType) -> bool:
    """Whether this code's imports count: the user's, a built-in op's, or those of their packages."""
    file = frame.f_code.co_filename
    place = place_of(file)
    if place is Place.LOCAL and (_counts_main or frame.f_globals.get("__name__") != "__main__"):
        is_made_by_exec = file.startswith("<")  # then it is whoever ran it
        return not is_made_by_exec or (frame.f_back is not None and _counts(frame.f_back))
    return place is Place.BUILT_IN or (place is Place.INSTALLED and file in record.digests)


def _is_loader(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LOADERS)


def _asker(frame: FrameType | None) -> tuple[FrameType | None, str]:
    """The nearest code beyond the machinery that loads files, and the module that it imports, if any."""
    module = ""
    while frame:
        code = frame.f_code
        place = place_of(code.co_filename)
        if place is Place.SYSTEM:
            if code.co_filename.endswith(_QUOTING):
                return None, ""
            if code.co_name == "_find_and_load":
                module = module or frame.f_locals.get("name", "")
        elif not (frame.f_globals is globals() or (place is Place.TORCH and code.co_name == "load_library")):
            break
        frame = frame.f_back
    return frame, module


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS and not record.thread.is_recording:
        with record.recording(), contextlib.suppress(FileNotFoundError):  # the working folder may be gone
            _HANDLERS[event](*args)


def _on_exec(code: Any) -> None:
    has_file = isinstance(code, CodeType) and not code.co_filename.startswith("<")
    if has_file and (file := _loaded(code.co_filename, is_run=True)):
        record.by_module.setdefault(file, set())


def _on_open(path: Any, mode: Any, flags: int) -> None:
    if _is_path(path) and os.fsdecode(path).endswith(_SUFFIXES):
        if flags & (os.O_WRONLY | os.O_RDWR):
            record.generated.add(record.absolute(path))
        else:
            _loaded(path)


def _on_import(module: str, file: str | None, *rest: Any) -> None:
    if file:  # only an extension module has one
        _loaded(file, is_run=True)


def _on_dlopen(path: Any) -> None:
    if _is_path(path) and os.sep in os.fsdecode(path):
        _loaded(path, is_run=True)


def _on_scratch(path: Any) -> None:
    record.generated.add(record.absolute(path))


def _on_command(command: Any) -> None:
    """Count the sources that the user's code hands to a compiler of its own."""
    parts = command if isinstance(command, (list, tuple)) else [command]
    words = [word.strip("'\"") for part in filter(_is_path, parts) for word in os.fsdecode(part).split()]
    for before, word in zip(["", *words], words, strict=False):
        if before == "-o":
            _on_scratch(word)
        elif word.endswith(_SUFFIXES):
            _loaded(word)


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _loaded(path: Any, *, is_run: bool = False) -> str | None:
    """Record a file that is being loaded, if that is for the user. Returns its whole path if so."""
    file = record.absolute(path)
    place = place_of(file)
    if place in (Place.TORCH, Place.SYSTEM, Place.OPBENCH):
        return None
    frame, module = _asker(sys._getframe())
    if frame is None:
        return None
    # A user's module counts whoever imports it. What a library loads by path is its own cache.
    is_wanted = place is Place.LOCAL if module else _is_loader(frame) and is_run
    if not ((is_wanted or _counts(frame)) and record.add(file, module)):
        return None
    if not module:  # the wrappers attribute an import, since they know which module was meant
        record.attribute([file], frame)
    return file


_HANDLERS: dict[str, Callable[..., None]] = {
    "exec": _on_exec,
    "open": _on_open,
    "import": _on_import,
    "ctypes.dlopen": _on_dlopen,
    "tempfile.mkdtemp": _on_scratch,
    "tempfile.mkstemp": _on_scratch,
    "subprocess.Popen": lambda executable, arguments, *rest: _on_command(arguments),
    "os.system": _on_command,
}


@contextlib.contextmanager
def _extension_build(sources: Sequence[str], build_folder: str) -> Iterator[None]:
    """Note the sources of a `cpp_extension` build, and the headers that its compilers reported to Ninja."""
    folder = Path(build_folder).absolute()
    if any(frame.f_code.co_name == "load_inline" for frame, _ in traceback.walk_stack(None)):
        record.generated.update(map(record.absolute, sources))  # written from its arguments
    record.note(sources)
    try:
        yield
    finally:
        if (folder / ".ninja_deps").exists():
            with record.recording(), contextlib.suppress(FileNotFoundError):
                listed = subprocess.run(["ninja", "-t", "deps"], cwd=folder, capture_output=True, check=False)
                record.note(
                    folder / os.fsdecode(name) for name in re.findall(rb"(?m)^    (.+)$", listed.stdout)
                )
