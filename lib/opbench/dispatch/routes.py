"""Each proxy remembers where its last few kinds of call went, so that the next such call skips the choice."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from opbench.dispatch.runners import Kernel

if TYPE_CHECKING:
    from opbench.dispatch.proxy import OpsProxy

KEPT = 8  # they are tried one by one

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)

# Picks the tensors; checks them; (position, type, value) of the other arguments; the kernel.
Route = tuple[Callable[..., Any], Callable[..., bool], tuple[tuple[int, type, Any], ...], Kernel]
Routes = dict[Hashable, tuple[Route, ...]]

_proxies: "weakref.WeakValueDictionary[int, OpsProxy]" = weakref.WeakValueDictionary()
lock = threading.RLock()  # for every change to executors, their lists and an op's backends


def track(proxy: "OpsProxy") -> None:
    with lock:
        _proxies[id(proxy)] = proxy


def live_proxies() -> list["OpsProxy"]:
    with lock:
        return list(_proxies.values())


def forget_all() -> None:
    """Call this after the change. A thread that chose before it then writes to a table that nobody reads."""
    for proxy in live_proxies():
        proxy._routes = {}


def remember(
    routes: Routes, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any], kernel: Kernel
) -> None:
    """Does nothing for arguments that cannot be compared quickly."""
    tensors, positions, constants = [], [], []
    for position, value in enumerate((*args, *kwargs.values())):
        kind = type(value)
        if kind in _PLAIN_TENSORS and value.layout is torch.strided and not value.is_nested:
            tensors.append(value)
            positions.append(position)
        elif kind in _SCALARS:
            constants.append((position, kind, value))
        elif kind in (list, tuple, torch.Size) and all(type(item) is int for item in value):
            constants.append((position, kind, kind(value)))
        else:
            return
    if not tensors or len(set(map(id, tensors))) < len(tensors):  # the guard refuses one tensor given twice
        return
    # Torch's own guard, in C: type, dtype, device, sizes, strides, requires_grad and dispatch keys.
    guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    pick = itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(positions[0], positions[0] + 1))
    routes[key] = ((pick, guard.check, tuple(constants), kernel), *routes.get(key, ())[: KEPT - 1])
