"""Find a small shape on which a failure persists."""

import itertools
import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping

from opbench.validation.shapes import Shape, volume

MAX_TRIES = 50
_SHARE_OF_ONE, _SHARE_OF_ALL = 1 / 12, 1 / 4  # of the timeout


class Shrinker:
    """Shrinks one backend's failures, within a time limit for each and one for all."""

    def __init__(self, fixed: Collection[str], timeout: float) -> None:
        self._fixed, self._each, self._left = fixed, timeout * _SHARE_OF_ONE, timeout * _SHARE_OF_ALL
        self._known: dict[Hashable, Shape] = {}

    def __call__(self, shape: Mapping[str, int], fails: Callable[[Shape], bool], group: Hashable) -> Shape:
        """Failures of one `group` are expected to shrink to the same shape."""
        start = time.monotonic()
        found = shrink(shape, fails, self._known.get(group), self._fixed, min(self._each, self._left))
        self._known[group], self._left = found, self._left - (time.monotonic() - start)
        return found


def shrink(
    shape: Mapping[str, int],
    fails: Callable[[Shape], bool],
    known: Mapping[str, int] | None = None,
    fixed: Collection[str] = (),
    seconds: float = math.inf,
) -> Shape:
    """A small shape that `fails`, found greedily. `known`, where a like failure ended up, is tried first.

    No try starts after `seconds`.
    """
    best, deadline = dict(shape), time.monotonic() + seconds
    if seconds <= 0:
        return best
    if known is not None and volume(known) <= volume(best) and (known == best or fails(dict(known))):
        return dict(known)
    tries = itertools.count()
    passes = dict.fromkeys(best, 0)  # for each dimension, the largest smaller size that did not fail

    def shrinks(name: str, size: int) -> bool:
        failed = next(tries) < MAX_TRIES and time.monotonic() < deadline and fails(best | {name: size})
        (best if failed else passes)[name] = size
        return failed

    names = sorted((name for name in best if name not in fixed), key=best.__getitem__, reverse=True)
    for name in names:
        any(shrinks(name, size) for size in _smaller(best[name]))
    for name in names:  # the size at which it starts to fail often names the fault
        while best[name] - passes[name] > 1:
            shrinks(name, (best[name] + passes[name]) // 2)
    return best


def _smaller(size: int) -> list[int]:
    """Smaller sizes to try, rising. They keep the remainder modulo 8, which is often the trigger."""
    ladder = [1, 2, 3, 4, 8]
    for block in (16, 32, 64, 256, 1024, 4096, 16384):
        ladder.append(block + size % 8)
    return [candidate for candidate in ladder if candidate < size]
