"""Turn SIGINT, SIGTERM and SIGHUP into an exception, so that a run can clean up as it stops."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt, since event loops swallow other exceptions."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def signals_raise() -> Iterator[None]:
    """Raise Interrupted for the first signal in the block. Later ones are ignored, so clean-up can end."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            raise Interrupted(number)

    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
