"""Make a run folder, seal it, and point `latest` at it."""

import contextlib
import errno
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from opbench.errors import os_error_means
from opbench.store import tables
from opbench.store.files import temporary_beside, write_atomically, write_json
from opbench.store.journal import Journal, Row
from opbench.store.runs import COMPLETE, FORMAT, INCOMPLETE, Run, load_run

RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{3}[0-9a-f]{4}")


def new_folder(results: Path) -> Path:
    """A folder that no other run has. Names sort by starting time (UTC)."""
    with os_error_means(f"cannot make a run folder in {results}"):
        results.mkdir(parents=True, exist_ok=True)
        while True:
            stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")[:-3]
            folder = results.resolve() / f"{stamp}{uuid.uuid4().hex[:4]}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder


def runs_in(results: Path) -> list[Path]:
    """The run folders in `results`, oldest first."""
    return sorted(file.parent for file in results.glob("*/run.json") if RUN_NAME.fullmatch(file.parent.name))


def begin(folder: Path, meta: dict[str, Any], planned: dict[str, list[Row]]) -> None:
    """Write the plans, and a run.json that says incomplete: no kill or full disk leaves it looking done."""
    for job, keys in planned.items():
        Journal(folder, job).write_plan(keys)
    head = {"format_version": FORMAT, "name": folder.name, "state": INCOMPLETE}
    write_json(folder / "run.json", head | {"started": _now(), "finished": None, "notes": []} | meta)


def seal(folder: Path, notes: list[str]) -> Run:
    """Write the tables from the journals, and then the state."""
    run = load_run(folder)
    for name, table in run.meta["tables"].items():
        if name == "profiles":
            _write_profiles_as_csv(folder, run._rows(name), table["columns"])
        else:
            write_atomically(folder / f"{name}.csv", tables.as_csv(run._rows(name), table["columns"]))
        tables.write_parquet(folder / f"{name}.parquet", getattr(run, name))
    jobs = [
        job | {"seconds": (Journal(folder, job["name"]).outcome() or {}).get("seconds")}
        for job in run.meta["jobs"]
    ]
    save_meta(folder, run.meta | {"jobs": jobs, "notes": notes}, done=not run.unfinished)
    return load_run(folder)


def _write_profiles_as_csv(folder: Path, rows: list[Row], columns: dict[str, str]) -> None:
    """The calls without their details, whose JSON no spreadsheet could use, and the launches apart."""
    from opbench.profiling.rows import DETAILS, PROFILE_KEY, details

    plain = [name for name in columns if name not in DETAILS]
    write_atomically(folder / "profiles.csv", tables.as_csv(rows, plain))
    launches = tables.as_csv(details(rows, "launches"), [*PROFILE_KEY, *DETAILS["launches"]])
    write_atomically(folder / "launches.csv", launches)


def save_meta(folder: Path, meta: dict[str, Any], *, done: bool) -> None:
    state = {"state": COMPLETE, "finished": _now()} if done else {"state": INCOMPLETE, "finished": None}
    write_json(folder / "run.json", meta | state)


def point_latest(folder: Path) -> None:
    """Point `latest` at `folder` in one step, unless it already names a newer run."""
    link = folder.parent / "latest"
    with locked(folder.parent / ".latest.lock", wait=True):
        current = link.readlink().name if link.is_symlink() and link.exists() else ""
        if RUN_NAME.fullmatch(current) and current > folder.name:
            return
        temporary = temporary_beside(link)
        try:
            temporary.symlink_to(folder.name)
            temporary.replace(link)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether the lock was got. It ends with this process, however that ends."""
    descriptor = _open_lock(path)
    try:
        yield _lock(descriptor, fcntl.LOCK_EX, wait)
    finally:
        os.close(descriptor)


def _open_lock(path: Path) -> int:
    """Open the file for writing if possible, as NFS gives an exclusive lock only then."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        try:
            return os.open(path, os.O_RDWR)
        except PermissionError:  # another user made it
            return os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every file system has modes
        os.fchmod(descriptor, 0o666)  # for other users, whatever the umask; the file stays empty
    return descriptor


def _lock(descriptor: int, kind: int, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno == errno.EBADF and kind == fcntl.LOCK_EX:
            # NFS, and a file that we may only read. A shared lock still keeps out all who may write it.
            return _lock(descriptor, fcntl.LOCK_SH, wait)
        # Some cluster file systems have no locks; go on without.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
