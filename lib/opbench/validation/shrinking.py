"""Find a small shape on which a failure persists."""

import itertools
from collections.abc import Callable, Collection, Mapping

from opbench.validation.shapes import Shape, volume

MAX_TRIES = 50


def shrink(
    shape: Mapping[str, int],
    fails: Callable[[Shape], bool],
    known: Mapping[str, int] | None = None,
    fixed: Collection[str] = (),
) -> Shape:
    """A small shape that `fails`, found greedily. `known`, where a like failure ended up, is tried first."""
    best = dict(shape)
    if known is not None and volume(known) <= volume(best) and (known == best or fails(dict(known))):
        return dict(known)
    tries = itertools.count()
    passes = dict.fromkeys(best, 0)  # for each dimension, the largest smaller size that did not fail

    def shrinks(name: str, size: int) -> bool:
        failed = next(tries) < MAX_TRIES and fails(best | {name: size})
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
