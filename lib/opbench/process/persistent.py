"""A worker that holds one object and stays alive between calls of its methods."""

import contextlib
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbench.process.workers import run_in_worker


class LiveWorker:
    """Holds `make(*args)`. Starting it, and each call, may raise what `run_in_worker` raises."""

    def __init__(self, make: Callable[..., Any], *args: Any, timeout: float) -> None:
        with contextlib.ExitStack() as cleanup, tempfile.TemporaryDirectory(prefix="opbench-") as folder:
            # A named pipe, because a path reaches a forked worker and a spawned one alike.
            pipe = Path(folder) / "requests"
            os.mkfifo(pipe, 0o600)
            self._requests = os.open(pipe, os.O_RDWR)
            cleanup.callback(os.close, self._requests)
            self._answers = run_in_worker(_serve, pipe, make, args, timeout=timeout)
            cleanup.callback(self._answers.close)
            self.pid: int = next(self._answers)
            self._cleanup = cleanup.pop_all()
        self._is_frozen = False

    def call(self, method: str, *args: Any) -> Any:
        os.write(self._requests, pickle.dumps((method, args)))
        if self._is_frozen:
            self._signal(signal.SIGCONT)
            self._is_frozen = False
        return next(self._answers)

    def freeze(self) -> None:
        """Stop all its threads until the next call. Idle OpenMP threads would spin for milliseconds."""
        if not self._is_frozen:
            self._signal(signal.SIGSTOP)
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            self._is_frozen = True

    def close(self) -> None:
        self._cleanup.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        os.kill(self.pid, number)  # it may have left its group


def _serve(pipe: Path, make: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Any]:
    with pipe.open("rb") as requests:
        servant = make(*args)
        yield os.getpid()
        while True:
            method, arguments = pickle.load(requests)
            yield getattr(servant, method)(*arguments)
