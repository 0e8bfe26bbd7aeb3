"""Run a generator in a worker process, so that a crash, a hang or a flood of output costs only that job."""

import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from opbench.errors import UsageError, shorten
from opbench.machine import host
from opbench.process import worker_start
from opbench.process.worker_child import HEADER, MARK, set_phase
from opbench.statuses import Cause, Status
from opbench.virtual import activation

__all__ = ["WorkerDied", "run_in_worker", "set_phase"]

T = TypeVar("T")

LOG_TAIL_BYTES = 1500
POLL_SECONDS = 0.1
_SIGNAL_CAUSES: dict[int, Cause] = {signal.SIGKILL: Cause.OUT_OF_MEMORY, signal.SIGTERM: Cause.TERMINATED}
_READ_BYTES = 1 << 20
_LOG_KEPT_BYTES = 1 << 16  # a fault dump of 100 frames follows the kernel's last words, and is cut later


class WorkerDied(Exception):
    """A worker ended early or was ended. `summary` is one line, and `reason` adds the end of its log."""

    def __init__(self, cause: Cause, summary: str, log: str, phase: str) -> None:
        self.status = Status.TIMEOUT if cause == Cause.TIMEOUT else Status.CRASHED
        self.cause, self.summary, self.phase = cause, summary, phase
        self.reason = shorten(f"{summary}. The log ends:\n{log}" if log else summary)
        super().__init__(self.reason)


def run_in_worker(
    job: Callable[..., Iterable[T]], *args: Any, timeout: float, isolate: bool = True, virtual: bool = False
) -> Generator[T, None, None]:
    """Yield what the module-level generator function `job(*args)` yields in a process of its own.

    Raises WorkerDied when the process ends early, outgrows the memory limit, or neither yields nor calls
    `set_phase` for `timeout` seconds. A UsageError in the job is raised here. The worker and everything it
    started end with this generator, or with this process, however that ends.
    With `virtual`, the job's `cuda:0` is the virtual GPU.
    """
    if not isolate:
        if virtual:
            try:
                activation.activate()
            except RuntimeError as error:
                raise UsageError(str(error)) from None
        yield from job(*args)
        return
    with contextlib.ExitStack() as cleanup:
        yield from _Worker(job, args, virtual, cleanup).messages(timeout)


class _Worker:
    def __init__(
        self,
        job: Callable[..., Iterable[Any]],
        args: tuple[Any, ...],
        virtual: bool,
        cleanup: contextlib.ExitStack,
    ):
        self.memory_limit = host.worker_memory_limit()
        self.mark_file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.mark_file.truncate(MARK.size)
        self.selector = cleanup.enter_context(selectors.DefaultSelector())
        self.inbox, self.log = bytearray(), bytearray()
        self.exit_code: int | None = None
        with contextlib.ExitStack() as child_ends:
            messages, log = (self._pipe(buffer, cleanup, child_ends) for buffer in (self.inbox, self.log))
            self.pid = worker_start.start(job, args, virtual, messages, log, self.mark_file.fileno())
        cleanup.callback(self._kill)
        # Its input closes when this process ends, even by SIGKILL; it then ends the worker's group.
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        cleanup.enter_context(watchdog)
        cleanup.callback(watchdog.kill)
        cleanup.callback(self._kill)

    def _pipe(
        self, buffer: bytearray, cleanup: contextlib.ExitStack, child_ends: contextlib.ExitStack
    ) -> int:
        read_end, write_end = os.pipe()
        cleanup.callback(os.close, read_end)
        child_ends.callback(os.close, write_end)
        self.selector.register(read_end, selectors.EVENT_READ, buffer)
        return write_end

    def messages(self, timeout: float) -> Iterator[Any]:
        last_mark, deadline = self._read_mark(), time.monotonic() + timeout
        while True:
            ended = self._has_ended()  # asked first, so that its last words are read below
            self._read(0 if ended else POLL_SECONDS)
            for kind, body in self._unpack():
                if kind == "done":
                    return
                if kind == "usage":
                    raise UsageError(body)
                yield body
                deadline = time.monotonic() + timeout
            if (current := self._read_mark()) != last_mark:
                last_mark, deadline = current, time.monotonic() + timeout
            if ended:
                raise self._death()
            if time.monotonic() > deadline:
                raise self._death(Cause.TIMEOUT, f"no answer within {timeout:g} s")
            if host.resident_bytes(self.pid) > self.memory_limit:
                limit = f"{self.memory_limit / 2**30:.1f} GiB"
                raise self._death(
                    Cause.OUT_OF_MEMORY, f"out of memory: killed by SIGKILL for using more than {limit}"
                )

    def _read(self, wait: float) -> None:
        if not self.selector.get_map():
            time.sleep(min(wait, 0.005))  # both pipes are closed: the process is on its way out
            return
        for key, _ in self.selector.select(wait):
            if data := os.read(key.fd, _READ_BYTES):
                key.data.extend(data)
            else:
                self.selector.unregister(key.fd)
        del self.log[:-_LOG_KEPT_BYTES]

    def _unpack(self) -> Iterator[tuple[str, Any]]:
        while len(self.inbox) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self.inbox)[0]
            if len(self.inbox) < end:
                return
            message = pickle.loads(self.inbox[HEADER.size : end])
            del self.inbox[:end]
            yield message

    def _read_mark(self) -> tuple[int, bytes]:
        return MARK.unpack(os.pread(self.mark_file.fileno(), MARK.size, 0))

    def _has_ended(self) -> bool:
        # WNOWAIT leaves the id taken, so that killing the group later cannot hit a stranger.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _kill(self) -> int:
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            os.kill(self.pid, signal.SIGKILL)
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.exit_code

    def _death(self, cause: Cause | None = None, summary: str = "") -> WorkerDied:
        code = self._kill()
        self._read(0)
        label = self._read_mark()[1].rstrip(b"\0").decode(errors="replace")
        cause = cause or _SIGNAL_CAUSES.get(-code, Cause.CRASH)
        return WorkerDied(cause, summary or _describe_exit(code), _tail(self.log), label)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the process exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"killed by {name} ({'out of memory?' if name == 'SIGKILL' else signal.strsignal(-code)})"


def _tail(log: bytearray) -> str:
    """The end of the log, without the parts of a fault dump that say nothing about the kernel."""
    text = log.decode(errors="replace").replace("\0", "")
    before, stack, frames = text.rpartition("Stack (most recent call first):\n")
    if stack:
        text = (
            before
            + stack
            + "\n".join([line for line in frames.splitlines() if line.startswith("  File")][:4])
        )
    return text[-LOG_TAIL_BYTES:].strip()
