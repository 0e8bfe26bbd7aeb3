"""The files that this process has built its kernels from."""

import os
from collections.abc import Iterable
from pathlib import Path

_compiled: set[Path] = set()


def note(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Record the files that a build read. Call it whenever the build is made or found in a cache."""
    _compiled.update(Path(path).absolute() for path in paths)
