"""A progress bar for long work, where tqdm is installed and someone is watching."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_AFTER_SECONDS = 2.0


def with_progress(rows: Iterable[T], total: int, title: str) -> Iterable[T]:
    try:
        from tqdm import tqdm
    except ImportError:
        return rows
    watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(
        rows,
        title,
        total,
        leave=False,
        unit="row",
        delay=_AFTER_SECONDS,
        mininterval=0.5,
        disable=not watched,
    )
