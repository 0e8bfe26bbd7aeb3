"""Hands every call of an op to a listener, for `opbench.capture`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from opbench.dispatch import cache
from opbench.dispatch.interface import Op

# Takes the op, its arguments, and whether the call came through a compiled graph or a transform.
# Makes the call with `op._dispatch`, and returns the result.
Listener = Callable[[Any, tuple[Any, ...], dict[str, Any], bool], Any]


class Recorder:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = threading.local()

    @property
    def is_listening(self) -> bool:
        """Whether to report a call. Those that an op's backend makes are part of that op."""
        return not getattr(self._thread, "inside", False)

    def run(self, proxy: Op, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool) -> Any:
        self._thread.inside = True
        try:
            return self._listener(proxy, args, kwargs, traced)
        finally:
            self._thread.inside = False


recorder: Recorder | None = None  # for every thread, since a backward pass on a GPU runs in another

_in_use = threading.Lock()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hand every thread's calls of ops to `listener` within the block."""
    global recorder
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("another capture is running in this process")
    try:
        recorder = Recorder(listener)
        cache.forget_all()  # a cached call goes straight to its kernel
        yield
    finally:
        recorder = None
        _in_use.release()
