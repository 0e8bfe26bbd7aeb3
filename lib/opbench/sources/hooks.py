"""Watch a job's or a worker's process for the code that it loads. A training job is never watched.

The functions that import, open, link and start programs are wrapped. An audit hook would see the same, but it
cannot be removed, and makes each `id()` and `sys._getframe()` in a timed kernel several times as slow.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from opbench._compat import watching, wrap
from opbench.sources import record, wrapping
from opbench.sources.journal import SourceJournal
from opbench.sources.places import COUNTED, Place, is_in_a_cache, place_of
from opbench.sources.source import SOURCE_SUFFIXES
from opbench.sources.wrapping import Function, LikeABuiltin

VARIABLE = "OPBENCH_SOURCES"  # the journal of the job that this process works for

_SUFFIXES = (*SOURCE_SUFFIXES, ".cxx", ".hh", ".hxx", ".inl", ".inc", ".tpp", ".cubin", ".fatbin", ".jinja")
# The parts of opbench that load code for the user.
_LOADERS = tuple(
    str(Path(__file__).parents[1] / name)
    for name in ("targets", "dispatch/external.py", "dispatch/executors")
)
_WRAPPERS = (__file__, wrapping.__file__)
_QUOTING = ("linecache.py", "tokenize.py")  # they read source to show it

_is_watching, _counts_main = False, True


def watch(*, counts_main: bool = True) -> None:
    """Record from now on what this process loads, and in a job also write it to the job's journal.

    Without `counts_main`, the imports of `__main__` are left out: it is one of opbench's own notebooks.
    """
    global _is_watching, _counts_main
    with record.recording():
        record.journal = SourceJournal(Path(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None
    if _is_watching:
        return
    _is_watching, _counts_main = True, counts_main
    wrapping.replace(["builtins.open", "io.open"], lambda plain: LikeABuiltin(_before(_on_open)(plain)))
    wrappers = [
        LikeABuiltin.__call__,
        wrapping.replace(["builtins.__import__"], _watched_import),
        wrapping.replace([watching.IMPORT_BY_NAME], _watched_import_by_name),
        wrapping.replace(["io.open_code"], _before(note_running)),
        wrapping.replace(["os.system"], _before(_on_command)),
        wrapping.replace(["sys.audit"], _before(_on_event)),
    ]
    # These run once for each file, so they stay on while a kernel is timed.
    wrap("importlib.machinery.SourceFileLoader.get_code", _before(_on_module))
    wrap("importlib.machinery.ExtensionFileLoader.create_module", _before(_on_module))
    wrap("ctypes.CDLL.__init__", _before(_on_library))
    watching.hide_from_dynamo(*wrappers)
    watching.around_extension_builds(_extension_build)


def note_running(path: str | os.PathLike[str]) -> None:
    """Record a file whose code is about to run."""
    if _is_watching:
        with record.recording():
            if file := _loaded(path, is_run=True):
                record.by_module.setdefault(file, set())


def _watched_import(plain: Function) -> Function:
    def call(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = plain(name, globals, locals, fromlist, level)
        if not record.thread.is_recording and (frame := sys._getframe().f_back) and _counts(frame):
            with record.recording():
                whole = getattr(module, "__name__", name) if level else name
                _imported(record.named_by_import(whole, fromlist or ()), frame)
        return module

    return call


def _watched_import_by_name(plain: Function) -> Function:
    def call(name: str, package: str | None = None, level: int = 0) -> Any:
        module = plain(name, package, level)
        if not record.thread.is_recording and sys._getframe(1).f_code.co_name == "import_module":
            with record.recording():
                frame = _asker(sys._getframe())[0]
                if frame and (_counts(frame) or _is_loader(frame)):
                    _imported([getattr(module, "__name__", name) if level else name], frame)
        return module

    return call


def _before(handler: Function) -> Callable[[Function], Function]:
    """A decorator that first gives `handler` the arguments. Bad ones are for the function to reject."""

    def decorator(plain: Function) -> Function:
        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not record.thread.is_recording:
                # The working folder may be gone.
                with record.recording(), contextlib.suppress(FileNotFoundError, TypeError, ValueError):
                    handler(*args, **kwargs)
            return plain(*args, **kwargs)

        return call

    return decorator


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
        elif not (code.co_filename in _WRAPPERS or (place is Place.TORCH and code.co_name == "load_library")):
            break
        frame = frame.f_back
    return frame, module


def _on_module(loader: Any, *rest: Any, **options: Any) -> None:
    note_running(loader.path)


def _on_open(file: Any, mode: str = "r", *rest: Any, **options: Any) -> None:
    if _is_path(file) and os.fsdecode(file).endswith(_SUFFIXES):
        if set(mode) & set("wxa+"):
            _on_scratch(file)
        else:
            _loaded(file)


def _on_library(library: Any, name: Any, *rest: Any, **options: Any) -> None:
    if _is_path(name) and os.sep in os.fsdecode(name):
        _loaded(name, is_run=True)


def _on_event(event: str, *args: Any) -> None:
    """The standard library announces these through `sys.audit`."""
    if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
        _on_scratch(args[0])
    elif event == "subprocess.Popen":
        _on_command(args[1])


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
    if place not in COUNTED:
        return None
    frame, module = _asker(sys._getframe())
    if frame is None:
        return None
    is_for_a_library = not module and place_of(frame.f_code.co_filename) is Place.INSTALLED
    if is_for_a_library and place is Place.LOCAL and is_in_a_cache(file):
        return None  # as Triton's binaries, which follow from code that counts
    # A user's module counts whoever imports it.
    is_wanted = place is Place.LOCAL if module else _is_loader(frame) and is_run
    if not ((is_wanted or _counts(frame)) and record.add(file, module)):
        return None
    if not module:  # the wrappers attribute an import, since they know which module was meant
        record.attribute([file], frame)
    return file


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
