"""One tank of fuel for all executors, which `opbench.bisect` fills anew for each run of a model."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch import routes
from opbench.dispatch.call_sites import call_site

if TYPE_CHECKING:
    from opbench.dispatch.proxy import OpsProxy


@dataclass(frozen=True)
class Substitution:
    """One call that an executor served in place of the reference, a torch function or a graph's nodes."""

    op: str
    backend: str
    in_place_of: str
    call_site: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]


class Tank:
    def __init__(self, fuel: int | None) -> None:
        self.fuel = fuel
        self.made: list[Substitution] = []
        self._lock = threading.Lock()
        self._thread = threading.local()

    @property
    def is_counting(self) -> bool:
        """False within a substitution: whatever its kernel calls is part of it."""
        return not getattr(self._thread, "inside", False)

    @property
    def is_empty(self) -> bool:
        return self.fuel is not None and len(self.made) >= self.fuel

    def run(
        self,
        proxy: "OpsProxy",
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        original: Callable[[], Any],
        in_place_of: str,
        site: str = "",
    ) -> Any:
        """The op while there is fuel, and after that what it stands in for."""
        with self._lock:
            allowed = not self.is_empty
            if allowed:
                tensors = [v for v in pytree.tree_leaves((args, dict(kwargs))) if isinstance(v, Tensor)]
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


tank: Tank | None = None  # for every thread, since a backward pass on a GPU runs in another

_filling = threading.Lock()


@contextlib.contextmanager
def limited(fuel: int | None) -> Iterator[Tank]:
    global tank
    if not _filling.acquire(blocking=False):
        raise RuntimeError("another bisection is running in this process")
    try:
        tank = filled = Tank(fuel)
        routes.forget_all()
        yield filled
    finally:
        tank = None
        _filling.release()


def is_out_of_fuel() -> bool:
    return not torch.compiler.is_compiling() and (current := tank) is not None and current.is_empty


def substitute(
    proxy: "OpsProxy",
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    original: Callable[[], Any],
    in_place_of: str,
    site: str = "",
) -> Any:
    """Call the op, unless a bisection has run out of fuel."""
    if torch.compiler.is_compiling() or (current := tank) is None or not current.is_counting:
        return proxy(*args, **kwargs)
    return current.run(proxy, args, kwargs, original, in_place_of, site)
