"""The on-disk build cache. Safe under concurrent threads and processes, and after a killed build.

Which files a build reads is known only afterwards. So each key has a folder of manifests, one for each build,
and a build is found if the files in its manifest are still as they were. ccache's direct mode works likewise.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from opbench import sources
from opbench.jit import inputs
from opbench.jit.inputs import Inputs, State

_MOST_MANIFESTS = 32  # of one key, since a miss tries them all

Builder = Callable[[Path], Inputs | None]


class Build(NamedTuple):
    path: Path  # its name differs whenever the key or an input does
    read: list[str]


def cache_folder() -> Path:
    folder = _chosen_folder()
    return _temporary_cache(folder, reason) if (reason := _why_not_writable(folder)) else folder


def keeps_builds() -> bool:
    """Whether a build outlasts this process."""
    return not _why_not_writable(_chosen_folder())


def cached(name: str, key: Sequence[str], suffix: str, build: Builder) -> Build:
    """The file that `build(path)` writes, built once for each `key` and each state of its inputs.

    `build` returns its inputs, or None if the key holds them all. `path` lies in a scratch folder, which it
    may use for other files.
    """
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII)[:60]
    manifests = cache_folder() / f"{stem}-{_digest([*key, suffix])}.manifests"
    if not (found := _find(manifests)):
        with FileLock(manifests.with_suffix(".lock"), mode=0o666):  # other users must open it for writing
            found = _find(manifests) or _make(manifests, stem, suffix, build)
    sources.note(found.read)
    return found


def _find(manifests: Path) -> Build | None:
    for manifest in _newest_first(manifests):
        try:
            checksum, rows = json.loads(manifest.read_bytes())
            recorded = list(map(State._make, rows))
        except (OSError, ValueError, TypeError):
            continue
        target = manifests.with_name(manifest.stem)
        # Loading a truncated library kills the process with SIGBUS, so it must be noticed first.
        if (states := inputs.confirmed(recorded)) is not None and inputs.digest(target) == checksum:
            if states != recorded:  # with the new stamps, the next process need not read the files
                with contextlib.suppress(OSError):
                    _write(manifest, checksum, states)
            return Build(target, inputs.files_in(states))
    return None


def _make(manifests: Path, stem: str, suffix: str, build: Builder) -> Build:
    with tempfile.TemporaryDirectory(dir=manifests.parent, prefix="building-") as scratch:
        built, start = Path(scratch, manifests.stem + suffix), time.time_ns()
        used = (build(built) or Inputs()).outside(Path(scratch))
        states = inputs.states_of(used)
        # If it is unknown what the compiler saw, the result serves this caller alone.
        is_known = used.is_complete and not inputs.changed_since(start, states)
        contents = [(state.path, state.names, state.content) for state in states]
        version = _digest([manifests.name, contents if is_known else uuid.uuid4().hex])
        target = built.replace(manifests.with_name(f"{stem}-{version}{suffix}"))
    if not used.is_complete:
        warnings.warn(
            f"the compiler or linker did not list the files that it read for {stem}, so every process builds "
            "it again; set CXX to a GCC or Clang that takes -M and -Wl,-t",
            RuntimeWarning,
            stacklevel=2,
        )
    if is_known:
        manifests.mkdir(exist_ok=True)
        _write(manifests / f"{target.name}.json", inputs.digest(target), states)
        for old in _newest_first(manifests)[_MOST_MANIFESTS:]:
            old.unlink(missing_ok=True)
    return Build(target, inputs.files_in(states))


def _newest_first(manifests: Path) -> list[Path]:
    try:
        return sorted(manifests.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)
    except OSError:  # the holder of the lock has just deleted one
        return []


def _write(manifest: Path, checksum: str, states: Sequence[State]) -> None:
    draft = manifest.with_name(uuid.uuid4().hex)
    draft.write_text(json.dumps([checksum, states]))
    draft.replace(manifest)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _chosen_folder() -> Path:
    # Path.expanduser would raise for an unknown user.
    if chosen := os.environ.get("OPBENCH_CACHE"):
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home).absolute() / "opbench"


def _why_not_writable(folder: Path) -> str | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror or repr(error)
    return None


@functools.cache
def _temporary_cache(folder: Path, reason: str) -> Path:
    warnings.warn(
        f"cannot write to the build cache {folder} ({reason}), so every process rebuilds its kernels; "
        "set OPBENCH_CACHE to a writable folder",
        RuntimeWarning,
        stacklevel=2,
    )
    temporary = Path(tempfile.mkdtemp(prefix="opbench-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return temporary
