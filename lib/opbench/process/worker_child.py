"""The inside of a worker process. Also the entry point of a freshly started one."""

import contextlib
import faulthandler
import mmap
import os
import pickle
import resource
import signal
import struct
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from opbench.errors import UsageError, describe_error

HEADER = struct.Struct("<Q")
MARK = struct.Struct("<Q248s")  # a counter and a label

_mark_page: mmap.mmap | None = None
_mark_count = 0


def set_phase(label: str) -> None:
    """Say what this worker is about to do. Restarts its timeout, and names the culprit if it dies.

    Costs well under a microsecond, and does nothing outside a worker.
    """
    global _mark_count
    if _mark_page is not None:
        _mark_count += 1
        MARK.pack_into(_mark_page, 0, _mark_count, label.encode(errors="replace"))


def serve(job: Callable[[], Iterable[Any]], messages_fd: int, mark_fd: int) -> NoReturn:
    """Send everything that `job()` yields to the parent, then end this process."""
    global _mark_page
    code = 1
    try:
        _mark_page = mmap.mmap(mark_fd, MARK.size)
        _prepare_to_crash()
        with os.fdopen(messages_fd, "wb") as pipe:
            try:
                for message in job():
                    _send(pipe, "message", message)
                _send(pipe, "done", None)
            except UsageError as error:
                _send(pipe, "usage", str(error))
        code = 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        traceback.print_exc(limit=-2)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code & 0xFF)  # a forked child must not run its parent's exit handlers


def _prepare_to_crash() -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    # Jupyter and pytest replace these with objects that talk to the parent's threads.
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    faulthandler.disable()
    faulthandler.enable(2, all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should take this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _send(pipe: BinaryIO, kind: str, body: Any) -> None:
    data = pickle.dumps((kind, body))
    pipe.write(HEADER.pack(len(data)) + data)
    pipe.flush()


def main() -> NoReturn:
    job_fd, messages_fd, mark_fd = map(int, sys.argv[1:])

    def job() -> Iterable[Any]:
        with os.fdopen(job_fd, "rb") as file:
            try:
                function, args = pickle.load(file)
            except Exception as error:
                raise UsageError(cannot_send(error)) from None
        return function(*args)

    serve(job, messages_fd, mark_fd)


def cannot_send(error: Exception) -> str:
    return (
        f"this op cannot be sent to a worker process ({describe_error(error)}). "
        "Put it in a .py file and pass the file's path, or pass isolate=False to run it in this process."
    )
