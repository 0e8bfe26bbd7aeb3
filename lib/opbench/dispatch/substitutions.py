"""Counts and limits the calls that executors serve in place of PyTorch, for `opbench.bisect`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opbench.dispatch import cache
from opbench.dispatch.call_sites import call_site
from opbench.dispatch.interface import Op
from opbench.tensors import tensors_in


@dataclass(frozen=True)
class Substitution:
    """One call that an executor served in place of the reference, a torch function or a graph's nodes."""

    op: str
    backend: str
    in_place_of: str
    call_site: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]


class Limit:
    """Allows `fuel` substitutions across all executors, or any number for None, and lists those made."""

    def __init__(self, fuel: int | None) -> None:
        self.fuel = fuel
        self.made: list[Substitution] = []
        self._lock = threading.Lock()
        self._thread = threading.local()

    @property
    def is_counting(self) -> bool:
        """Whether to count a call. Those that a substitution's kernel makes are part of it."""
        return not getattr(self._thread, "inside", False)

    @property
    def is_empty(self) -> bool:
        return self.fuel is not None and len(self.made) >= self.fuel

    def run(
        self,
        proxy: Op,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        original: Callable[[], Any],
        in_place_of: str,
        site: str = "",
    ) -> Any:
        """Call the op while there is fuel, and `original` after that."""
        with self._lock:
            allowed = not self.is_empty
            if allowed:
                tensors = tensors_in((args, dict(kwargs)))
                shapes, dtypes = tuple(tuple(t.shape) for t in tensors), tuple(t.dtype for t in tensors)
                backend = proxy._choose(args, kwargs).name
                self.made.append(
                    Substitution(proxy.name, backend, in_place_of, site or call_site(), shapes, dtypes)
                )
        if not allowed:
            return original()
        self._thread.inside = True
        try:
            return proxy(*args, **kwargs)
        finally:
            self._thread.inside = False


active: Limit | None = None  # for every thread, since a backward pass on a GPU runs in another

_in_use = threading.Lock()


@contextlib.contextmanager
def limited(fuel: int | None) -> Iterator[Limit]:
    """Apply a new limit to every thread within the block."""
    global active
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("another bisection is running in this process")
    try:
        active = limit = Limit(fuel)
        cache.forget_all()
        yield limit
    finally:
        active = None
        _in_use.release()


def is_out_of_fuel() -> bool:
    return not torch.compiler.is_compiling() and (current := active) is not None and current.is_empty


def substitute(
    proxy: Op,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    original: Callable[[], Any],
    in_place_of: str,
    site: str = "",
) -> Any:
    """Call the op, unless a bisection has run out of fuel."""
    if torch.compiler.is_compiling() or (current := active) is None or not current.is_counting:
        return proxy(*args, **kwargs)
    return current.run(proxy, args, kwargs, original, in_place_of, site)
