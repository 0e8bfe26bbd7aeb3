"""Temporary replacement of attributes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # owner, attribute, replacement

_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Like `unittest.mock.patch.object`, but fast enough for hundreds of attributes at every launch."""
    originals = []
    try:
        for owner, name, value in patches:
            originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)
        yield
    finally:
        _restore(originals)


def recorded_patches(owners: Iterable[Any], apply: Callable[[], object]) -> list[Patch]:
    """Call `apply`, undo what it sets on `owners`, and return that as patches."""
    before = {owner: dict(vars(owner)) for owner in owners}
    apply()
    patches = [
        (owner, name, value)
        for owner, originals in before.items()
        for name, value in vars(owner).items()
        if value is not originals.get(name, _ABSENT)
    ]
    _restore([(owner, name, before[owner].get(name, _ABSENT)) for owner, name, _ in patches])
    return patches


def _restore(originals: list[Patch]) -> None:
    for owner, name, original in reversed(originals):
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
