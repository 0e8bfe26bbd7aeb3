"""One job's files: the rows planned, the rows recorded as they were produced, and how it ended.

Each attempt appends JSON lines to a file of its own, so writers never meet, on a shared file system either.
"""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opbench.store.files import write_atomically, write_json

Row = dict[str, Any]
Key = tuple[str, ...]

_SYNC_SECONDS = 1.0


class Journal:
    def __init__(self, run: Path, job: str) -> None:
        self.folder = run / "jobs" / job
        self.printed = self.folder / "printed.txt"  # what its backends printed, if anything
        self.sources = self.folder / "sources.jsonl"  # the files and packages that its processes loaded
        self._counted: dict[Path, tuple[int, int]] = {}  # file -> bytes read, lines in them

    def write_plan(self, keys: Iterable[Mapping[str, str]]) -> None:
        write_atomically(self.folder / "planned.jsonl", "".join(json.dumps(key) + "\n" for key in keys))

    def planned(self) -> Iterator[Row]:
        return _read_lines(self.folder / "planned.jsonl")

    @contextmanager
    def recorder(self, name: str | None = None) -> Iterator[Callable[[Row], None]]:
        """A function that records a row. Once it returns, the row survives this process.

        A lone writer may `name` its file, as rows-*.jsonl, and add to it in every attempt.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        synced = time.monotonic()
        with (self.folder / (name or f"rows-{time.time_ns()}-{uuid.uuid4().hex[:6]}.jsonl")).open(
            "ab"
        ) as file:
            if file.tell():
                file.write(b"\n")  # a kill may have cut the last line short

            def record(row: Row) -> None:
                nonlocal synced
                file.write(json.dumps(row, default=_plain).encode() + b"\n")
                file.flush()
                if time.monotonic() - synced > _SYNC_SECONDS:
                    os.fsync(file.fileno())
                    synced = time.monotonic()

            yield record
            os.fsync(file.fileno())

    def recorded(self, key_columns: Iterable[str]) -> dict[Key, Row]:
        """The recorded rows, by key. Where two attempts recorded one key, the first stands."""
        rows: dict[Key, Row] = {}
        columns = list(key_columns)
        for path in sorted(self.folder.glob("rows-*.jsonl")):
            for row in _read_lines(path):
                if all(name in row for name in columns):
                    rows.setdefault(key_of(row, columns), row)
        return rows

    def count(self) -> int:
        """Lines recorded so far. Reads only what is new, so that progress can be polled."""
        for path in self.folder.glob("rows-*.jsonl"):
            offset, lines = self._counted.get(path, (0, 0))
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read()
            self._counted[path] = (offset + len(data), lines + data.count(b"\n"))
        return sum(lines for _, lines in self._counted.values())

    def write_outcome(self, problem: str, seconds: float) -> None:
        """Record how the job ended. `problem` is empty when it ran to its end."""
        write_json(self.folder / "outcome.json", {"problem": problem, "seconds": round(seconds, 1)})

    def outcome(self) -> Row | None:
        try:
            return json.loads((self.folder / "outcome.json").read_bytes())
        except (OSError, ValueError):
            return None

    def forget_outcome(self) -> None:
        (self.folder / "outcome.json").unlink(missing_ok=True)


def key_of(row: Mapping[str, Any], columns: Iterable[str]) -> Key:
    return tuple(str(row[name]) for name in columns)


def _read_lines(path: Path) -> Iterator[Row]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # cut short by a kill or a full disk: it counts as missing
                continue
            if isinstance(row, dict):
                yield row


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
