"""A worker that holds one object and stays alive between calls of its methods."""

import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from opbench.process.worker_main import Connection
from opbench.process.workers import Worker, activate_virtual_gpu


class PersistentWorker:
    """Holds `make(*args)`. The options, and what starting and calling may raise, are `run_in_worker`'s.

    It can be called again after a UsageError, but not after WorkerDied. With `isolate=False` the object
    is held in this process, and its exceptions propagate.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        *args: Any,
        timeout: float,
        isolate: bool = True,
        virtual: bool = False,
    ) -> None:
        self._worker: Worker | None = None
        self._is_frozen = False
        if not isolate:
            if virtual:
                activate_virtual_gpu()
            self._held, self.pid = make(*args), os.getpid()
            return
        self._worker = Worker(functools.partial(_answer_calls, make, args), timeout, virtual)
        try:
            self.pid = self._worker.receive()
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> Any:
        """What the object's `method(*args)` returns."""
        if self._worker is None:
            return getattr(self._held, method)(*args)
        self._worker.send((method, args))
        if self._is_frozen:
            self._worker.child.send(signal.SIGCONT)
            self._is_frozen = False
        return self._worker.receive()

    def freeze(self) -> None:
        """Stop all its threads until the next call. Idle OpenMP threads would spin for milliseconds."""
        if self._worker and not self._is_frozen:
            self._worker.child.send(signal.SIGSTOP)
            self._worker.child.wait(os.WSTOPPED)
            self._is_frozen = True

    def close(self) -> None:
        """End the process, or drop the object."""
        self._held = None
        if self._worker:
            self._worker.close()


def _answer_calls(make: Callable[..., Any], args: tuple[Any, ...], parent: Connection) -> None:
    held = make(*args)
    parent.send(os.getpid())
    while True:
        with parent.forwarding_errors():
            method, arguments = parent.receive()
            parent.send(getattr(held, method)(*arguments))
