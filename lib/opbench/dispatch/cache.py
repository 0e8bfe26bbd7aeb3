"""The dispatch cache: each op keeps the kernels that served its last few kinds of call."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from opbench._compat.dispatcher import TensorGuards
from opbench.dispatch.interface import Op
from opbench.dispatch.runners import Kernel
from opbench.dispatch.torch_state import PLAIN_TENSORS, SCALAR_TYPES

KEPT = 8  # they are tried one by one

# Picks the tensors; checks them; (position, type, value) of the other arguments; the kernel.
Entry = tuple[Callable[..., Any], Callable[..., bool], tuple[tuple[int, type, Any], ...], Kernel]
Cache = dict[Hashable, tuple[Entry, ...]]

_proxies: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()
lock = threading.RLock()  # for every change to executors, their lists and an op's backends


def track(proxy: Op) -> None:
    with lock:
        _proxies[id(proxy)] = proxy


def live_proxies() -> list[Op]:
    with lock:
        return list(_proxies.values())


def forget_all() -> None:
    """Empty every op's cache. Call it after a change: a thread that chose earlier then fills a dead cache."""
    for proxy in live_proxies():
        proxy._cache = {}


def remember(
    cache: Cache, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any], kernel: Kernel
) -> None:
    """Add an entry for calls like this one, unless its arguments cannot be compared quickly."""
    tensors, positions, constants = [], [], []
    for position, value in enumerate((*args, *kwargs.values())):
        kind = type(value)
        if kind in PLAIN_TENSORS and value.layout is torch.strided and not value.is_nested:
            tensors.append(value)
            positions.append(position)
        elif kind in SCALAR_TYPES:
            constants.append((position, kind, value))
        elif kind in (list, tuple, torch.Size) and all(type(item) is int for item in value):
            constants.append((position, kind, kind(value)))
        else:
            return
    # Torch's own guard, in C, checks type, dtype, device, sizes, strides, requires_grad and dispatch keys.
    # It refuses one tensor given twice.
    if TensorGuards and tensors and len(set(map(id, tensors))) == len(tensors):
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        entry = (picker(positions), guard.check, tuple(constants), kernel)
        cache[key] = (entry, *cache.get(key, ())[: KEPT - 1])


def picker(positions: Sequence[int]) -> Callable[..., Any]:
    """Make a function, in C, that gives the items of a tuple at these positions as a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
