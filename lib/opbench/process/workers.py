"""Run a generator in a worker process, so that a crash, a hang or a flood of output costs only that job."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, TypeVar

from opbench import progress
from opbench.errors import UsageError, shorten
from opbench.machine import host
from opbench.process import pickling, printing, worker_main, worker_start
from opbench.process.worker_main import HEADER, PHASE, SHARED_BYTES, STATUS, Connection, in_phase, set_phase
from opbench.statuses import Cause, Status, disk_full_or
from opbench.virtual import activation

__all__ = ["Worker", "WorkerDied", "activate_virtual_gpu", "in_phase", "run_in_worker", "set_phase"]

T = TypeVar("T")

_SUSPENDED_SECONDS = 10.0  # a check that is this late shows that the job was suspended, as Slurm may do
LOG_TAIL_BYTES = 1500
CHECK_SECONDS = 0.1  # between checks of a worker's life, phase and memory
_NOTICE_SECONDS = 10.0
_STACK_SECONDS = 1.0  # for a worker to write its stack
_STACK_BYTES = 1 << 16
_COMPILERS = ("ninja", "make", "cmake", "nvcc", "cc", "c++", "gcc", "g++", "clang", "clang++")
_DUMP = "Stack (most recent call first):\n"
_SIGNAL_CAUSES: dict[int, Cause] = {signal.SIGKILL: Cause.OUT_OF_MEMORY, signal.SIGTERM: Cause.TERMINATED}


class WorkerDied(Exception):
    """A worker could not start, ended early or was ended. `summary` is one line; `reason` adds its log.

    `stack` is faulthandler's dump of where it was, if that is known.
    """

    def __init__(self, cause: Cause, summary: str, log: str, phase: str, stack: str = "") -> None:
        self.stack = stack
        self.status = Status.TIMEOUT if cause == Cause.TIMEOUT else Status.CRASHED
        self.cause, self.summary, self.phase = disk_full_or(cause, log), summary, phase
        self.reason = shorten(f"{summary}. The log ends:\n{log}" if log else summary)
        super().__init__(self.reason)


def run_in_worker(
    job: Callable[..., Iterable[T]],
    *args: Any,
    timeout: float,
    isolate: bool = True,
    virtual: bool = False,
    notice: str = "",
    build_seconds: float = 0.0,
) -> Generator[T, None, None]:
    """Yield what the module-level generator function `job(*args)` yields in a process of its own.

    Raises WorkerDied when the process ends early, outgrows the memory limit, or neither yields nor calls
    `set_phase` or `progress.heartbeat` for `timeout` seconds. A UsageError in the job is raised here.
    The worker and everything it started end with this generator, or with this process, however that ends.
    With `virtual`, the job's `cuda:0` is the virtual GPU. A `notice` is shown once if the job is slow.
    In the first `build_seconds`, a compiler that the job has started restarts the timeout too.
    """
    if not isolate:
        if virtual:
            activate_virtual_gpu()
        yield from job(*args)
        return
    task = functools.partial(_send_all, job, args)
    with contextlib.closing(Worker(task, timeout, virtual, notice, build_seconds)) as worker:
        while batch := worker.receive():
            yield from batch


def _send_all(job: Callable[..., Iterable[Any]], args: tuple[Any, ...], parent: Connection) -> None:
    for value in job(*args):
        parent.send([value])
    parent.send([])


def activate_virtual_gpu() -> None:
    """Switch the virtual GPU on in this process, for work that is not isolated."""
    try:
        activation.activate()
    except RuntimeError as error:
        raise UsageError(str(error)) from None


class Worker:
    """A child process that runs `task`. Its time and memory are limited while `receive` waits for it."""

    def __init__(
        self,
        task: worker_main.Task,
        timeout: float,
        virtual: bool,
        notice: str = "",
        build_seconds: float = 0.0,
    ) -> None:
        self._builds_until = time.monotonic() + build_seconds
        self._notice, self._notice_time = notice, time.monotonic() + min(_NOTICE_SECONDS, timeout / 2)
        self._timeout, self._memory_limit = timeout, host.worker_memory_limit()
        self._outbox, self._inbox = bytearray(), bytearray()
        self._phase, self._next_check = bytes(PHASE.size), time.monotonic() + CHECK_SECONDS
        self._status = bytes(STATUS.size)
        self._death: WorkerDied | None = None
        self._relay = printing.Relay()
        with contextlib.ExitStack() as cleanup:
            try:
                self._start(task, virtual, cleanup)
            except OSError as error:
                if error.errno not in worker_main.DISK_FULL_ERRORS:
                    raise
                raise WorkerDied(Cause.DISK_FULL, f"its worker could not start: {error}", "", "") from None
            self.close = cleanup.pop_all().close

    def _start(self, task: worker_main.Task, virtual: bool, cleanup: contextlib.ExitStack) -> None:
        self._phase_file = cleanup.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._phase_file.write(
            bytes(SHARED_BYTES)
        )  # on a full disk, a mapped sparse file would end in SIGBUS
        self._socket, their_socket = socket.socketpair()
        cleanup.enter_context(self._socket).settimeout(CHECK_SECONDS)
        with their_socket:
            their_socket.setblocking(True)  # whatever the process's default timeout is
            descriptors = their_socket.fileno(), self._phase_file.fileno()
            if worker_start.prepare_to_fork():
                self.child = worker_start.fork(task, descriptors, virtual, self._relay.feed)
            else:
                self.send(task)
                self.child = worker_start.spawn(descriptors, virtual, self._relay.feed)
            cleanup.callback(self._relay.close)
            cleanup.callback(self.child.end)

    def send(self, message: Any) -> None:
        """Queue a message for the task's `Connection.receive`. It goes out while `receive` waits."""
        try:
            data = pickling.dumps(message)
        except Exception as error:
            raise worker_main.cannot_send(error) from error
        self._outbox += HEADER.pack(len(data)) + data

    def receive(self) -> Any:
        """The worker's next value. All that it sent before it died comes before its WorkerDied."""
        self._deadline = time.monotonic() + self._timeout
        while not (end := self._message_end()):
            progress.raise_if_stopped()
            has_moved = self._transfer()
            if self._death and not has_moved:
                raise self._death
            if not self._death and (not has_moved or time.monotonic() >= self._next_check):
                self._check()
        value, error = pickle.loads(self._inbox[HEADER.size : end])
        del self._inbox[:end]
        if error:
            raise self._end(Cause.DISK_FULL, str(error)) if isinstance(error, OSError) else error
        return value

    def _message_end(self) -> int:
        """Where the first message in the inbox ends, or 0 until all of it is there."""
        end = HEADER.size + (HEADER.unpack_from(self._inbox)[0] if len(self._inbox) >= HEADER.size else 0)
        return end if end <= len(self._inbox) else 0

    def _transfer(self) -> bool:
        """Write some of the outbox, or else read some into the inbox. False if no byte moved."""
        with contextlib.suppress(TimeoutError, ConnectionError):
            if self._outbox:
                del self._outbox[: self._socket.send(self._outbox)]
                return True
            if data := self._socket.recv(1 << 16):
                self._inbox += data
                return True
        time.sleep(0.002)  # an exiting process closes its socket before it can be waited for
        return False

    def _check(self) -> None:
        """End the worker if it has died, or is past its timeout or its memory limit."""
        now = time.monotonic()
        if (late := now - self._next_check) > _SUSPENDED_SECONDS:
            self._deadline = min(self._deadline + late, now + self._timeout)
        self._next_check = now + CHECK_SECONDS
        self._relay.show()
        if self._notice and now > self._notice_time:
            with contextlib.suppress(OSError):
                progress.say(self._notice)
            self._notice = ""
        if (phase := self._read_phase()) != self._phase:
            self._phase, self._deadline = phase, now + self._timeout
        if now < self._builds_until and _runs_a_compiler(self.child.pid):
            self._deadline = now + self._timeout
        if (status := os.pread(self._phase_file.fileno(), STATUS.size, PHASE.size)) != self._status:
            self._status = status
            progress.heartbeat(status.rstrip(b"\0").decode(errors="replace"))
        if self.child.has_ended():
            self._end(_SIGNAL_CAUSES.get(-self.child.end(), Cause.CRASH), self.child.describe_exit())
        elif now > self._deadline and not self._message_end():
            self._end(Cause.TIMEOUT, f"no answer within {self._timeout:g} s")
        elif host.resident_bytes(self.child.pid) > self._memory_limit:
            limit = f"{self._memory_limit / 2**30:.1f} GiB"
            self._end(Cause.OUT_OF_MEMORY, f"out of memory: killed by SIGKILL for using more than {limit}")

    def _read_phase(self) -> bytes:
        return os.pread(self._phase_file.fileno(), PHASE.size, 0)

    def _end(self, cause: Cause, summary: str) -> WorkerDied:
        opened = _open_files(self.child.pid)
        stack = self._ask_for_stack()
        self.child.end()
        if "cpp_extension.py" in stack:  # torch's next build would wait for this one's lock file for ever
            for lock in (path for path in opened if path.name == "lock"):
                lock.unlink(missing_ok=True)
        phase = PHASE.unpack(self._read_phase())[1].rstrip(b"\0").decode(errors="replace")
        log = self.child.log
        self._death = WorkerDied(cause, summary, _tail(log), phase, stack or log.partition(_DUMP)[2])
        return self._death

    def _ask_for_stack(self) -> str:
        """Where a worker that still runs has got to. Asking ends it."""
        if not self.child.has_ended():
            os.kill(self.child.pid, worker_main.STACK_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while not self.child.has_ended() and time.monotonic() < deadline:
            time.sleep(0.002)
        return os.pread(self._phase_file.fileno(), _STACK_BYTES, SHARED_BYTES).decode(errors="replace")


def _runs_a_compiler(pid: int) -> bool:
    """Whether a child of this process is a compiler or a build tool. False where Linux does not say."""
    try:
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return any(
            Path(f"/proc/{child}/comm").read_text(errors="replace").strip() in _COMPILERS
            for child in children
        )
    except OSError:
        return False


def _open_files(pid: int) -> list[Path]:
    try:
        return [link.readlink() for link in Path(f"/proc/{pid}/fd").iterdir()]
    except OSError:
        return []


def _tail(text: str) -> str:
    """The end of a log, without the parts of a fault dump that say nothing about the kernel."""
    before, heading, dump = text.rpartition(_DUMP)
    if heading:
        frames = [line for line in dump.splitlines() if line.startswith("  File")]
        text = before + heading + "\n".join(frames[:4])
    return text[-LOG_TAIL_BYTES:].strip()
