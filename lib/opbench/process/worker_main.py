"""The code that runs inside a worker process, and the messages that it sends to its parent."""

import contextlib
import ctypes
import errno
import faulthandler
import mmap
import os
import pickle
import resource
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbench import progress
from opbench.errors import UsageError, describe_error, picklable
from opbench.process import printing
from opbench.process.child import run_and_exit
from opbench.sources import hooks
from opbench.virtual import extensions

HEADER = struct.Struct("<Q")  # before each message, in both directions: the length of its pickle
PHASE = struct.Struct("<Q248s")  # in memory shared with the parent: a counter and a label
STATUS = struct.Struct("<256s")  # after it: the latest status of `progress.heartbeat`
SHARED_BYTES = PHASE.size + STATUS.size
STACK_SIGNAL = signal.SIGVTALRM  # the worker writes its stack after the shared bytes, and ends
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_LINE_BUFFERED = 1  # _IOLBF

_phase_page: mmap.mmap | None = None
_phase_count = 0


def set_phase(label: str) -> None:
    """Say what this worker is about to do. Restarts its timeout, and becomes `WorkerDied.phase` if it dies.

    Costs well under a microsecond, and does nothing outside a worker.
    """
    global _phase_count
    if _phase_page is not None:
        _phase_count += 1
        PHASE.pack_into(_phase_page, 0, _phase_count, label.encode(errors="replace"))


@contextlib.contextmanager
def in_phase(label: str) -> Iterator[None]:
    """`set_phase` for a block, after which the earlier phase holds again."""
    earlier = _phase()
    set_phase(label)
    try:
        yield
    finally:
        set_phase(earlier)


def _phase() -> str:
    return PHASE.unpack_from(_phase_page)[1].decode(errors="replace") if _phase_page is not None else ""


def _pass_on_heartbeat(status: str) -> None:
    assert _phase_page is not None
    set_phase(_phase())
    if status:
        STATUS.pack_into(_phase_page, PHASE.size, status.encode(errors="replace"))


class Connection:
    """The worker's end of the socket to its parent."""

    def __init__(self, descriptor: int) -> None:
        self._reader, self._writer = os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb")

    def send(self, value: Any, error: UsageError | OSError | None = None) -> None:
        with contextlib.suppress(Exception):  # a line without its end. A backend may have closed the stream
            sys.stdout.flush()
        data = pickle.dumps((value, error))
        self._writer.write(HEADER.pack(len(data)) + data)
        self._writer.flush()

    def receive(self) -> Any:
        data = self._reader.read(*HEADER.unpack(self._reader.read(HEADER.size)))
        try:
            return pickle.loads(data)
        except Exception as error:
            raise cannot_send(error) from None

    @contextlib.contextmanager
    def forwarding_errors(self) -> Iterator[None]:
        """Send the parent a UsageError or a full disk's OSError, which are no crash of the task."""
        try:
            yield
        except UsageError as error:
            self.send(None, picklable(error))
        except OSError as error:
            if error.errno not in DISK_FULL_ERRORS:
                raise
            self.send(None, OSError(str(error)))


Task = Callable[[Connection], None]  # all that a worker does


def serve(task: Task, socket_fd: int, phase_fd: int) -> None:
    """Set this process up as a worker, and run `task`."""
    global _phase_page
    _phase_page = mmap.mmap(phase_fd, SHARED_BYTES)
    progress.heartbeat_listeners[:] = [_pass_on_heartbeat]
    # Jupyter and pytest replace these with objects that talk to the parent's threads.
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    with contextlib.suppress(ValueError):  # a worker is killed, so C's printf must not wait for its exit
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
    faulthandler.disable()
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(STACK_SIGNAL, phase_fd, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should take this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    extensions.refuse_without_a_gpu()
    parent = Connection(socket_fd)
    try:
        with parent.forwarding_errors():
            hooks.watch()
            task(parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.write(2, printing.END_MARK)
        raise


def main() -> None:
    """The entry point of a spawned worker, whose first message is its task."""
    run_and_exit(lambda: serve(lambda parent: parent.receive()(parent), *map(int, sys.argv[1:])))


def cannot_send(error: Exception) -> UsageError:
    return UsageError(
        f"this op cannot be sent to a worker process ({describe_error(error)}). "
        "Put it in a .py file and pass the file's path, or pass isolate=False to run it in this process."
    )
