"""A job's file of sources. Each is on disk before its code runs, and so before any row that depends on it."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbench.sources.source import Source


class SourceJournal:
    """The processes of a job all append to one file, each line in a single write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written = set(read([path]))

    def add(self, source: Source) -> None:
        if source in self._written:
            return
        # A kill or a full disk may have cut the last line short.
        line = "\n" + json.dumps(source.as_json() | {"time": time.time()})
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab") as file:
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())
        self._written.add(source)


def read(paths: Iterable[Path]) -> list[Source]:
    """The sources in these journals, in the order in which they were loaded."""
    return [source for _, source in sorted(line for path in paths for line in _lines(path))]


def _lines(path: Path) -> Iterator[tuple[float, Source]]:
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            item = json.loads(line)
            yield float(item["time"]), Source.from_json(item)
