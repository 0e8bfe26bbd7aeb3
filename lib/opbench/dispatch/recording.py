"""Hands every call of an op to a listener, for `opbench.capture`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opbench.dispatch import routes

if TYPE_CHECKING:
    from opbench.dispatch.proxy import OpsProxy

# Takes the op, its arguments, and whether the call came through a compiled graph or a transform.
# Makes the call with `op._dispatch`, and returns the result.
Listener = Callable[["OpsProxy", tuple[Any, ...], dict[str, Any], bool], Any]


class Recorder:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = threading.local()

    @property
    def is_listening(self) -> bool:
        """False within an op: whatever its backend calls is part of its time."""
        return not getattr(self._thread, "inside", False)

    def run(self, proxy: "OpsProxy", args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool) -> Any:
        self._thread.inside = True
        try:
            return self._listener(proxy, args, kwargs, traced)
        finally:
            self._thread.inside = False


recorder: Recorder | None = None  # for every thread, since a backward pass on a GPU runs in another

_in_use = threading.Lock()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    global recorder
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("another capture is running in this process")
    try:
        recorder = Recorder(listener)
        routes.forget_all()  # a remembered route goes straight to its kernel
        yield
    finally:
        recorder = None
        _in_use.release()
