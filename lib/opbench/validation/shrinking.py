"""Find a small shape on which a failure persists."""

from collections.abc import Callable, Mapping

from opbench.validation.shapes import Shape, volume

MAX_TRIES = 40


def shrink(
    shape: Mapping[str, int], fails: Callable[[Shape], bool], known: Mapping[str, int] | None = None
) -> Shape:
    """Greedy, the largest dimension first. `known` is where a failure of the same kind ended up."""
    best = dict(shape)
    if known is not None and volume(known) <= volume(best) and (known == best or fails(dict(known))):
        return dict(known)
    tries = 0
    for name in sorted(best, key=best.__getitem__, reverse=True):
        for size in _smaller(best[name]):
            if (tries := tries + 1) > MAX_TRIES:
                return best
            if fails(best | {name: size}):
                best[name] = size
                break
    return best


def _smaller(size: int) -> list[int]:
    """Rising, and with the remainder that `size` leaves a block, since that is often the trigger."""
    ladder = [1, 2, 3, 4, 8]
    for block in (16, 32, 64, 256, 1024, 4096, 16384):
        ladder.append(block + size % 8)
    return [candidate for candidate in ladder if candidate < size]
