"""Temporary replacement of attributes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # owner, attribute, replacement

_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Like `unittest.mock.patch.object`, but fast enough for every launch."""
    originals = []
    try:
        for owner, name, value in patches:
            originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)
        yield
    finally:
        _restore(originals)


def _restore(originals: list[Patch]) -> None:
    for owner, name, original in reversed(originals):
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
