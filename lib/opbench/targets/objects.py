"""Tensors and plain values inside any argument: in containers, and in objects such as a cache.

An object is copied attribute by attribute, with none of its own code run. One that cannot be is shared.
"""

import enum
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opbench._compat.modules import without_stores
from opbench._compat.trees import pytree
from opbench.tensors import tensors_in

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MUTABLE = (set, np.ndarray)  # copied whole
_BASES = (object, SimpleNamespace, dict, list)  # whose instances hold nothing that Python cannot see
_CONTAINERS_OF_THE_STANDARD_LIBRARY = ("types", "argparse", "collections")
_ITEMS = ""  # among the parts, those of a subclass of dict or list


def leaves(value: Any, name: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """All that is neither container nor object, by a path such as `cache.layers[0].keys`."""
    if isinstance(value, (Tensor, *PLAIN)):
        yield name, value
        return
    seen = set() if seen is None else seen
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        place = name + pytree.keystr(path)
        if not is_copied(leaf):
            yield place, leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            for key, part in _parts(leaf).items():
                found = leaves(part, f"{place}.{key}" if key else place, seen)
                yield from (
                    ((without_stores(n), v) for n, v in found) if isinstance(leaf, nn.Module) else found
                )


def held_tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_held(change: Callable[[Tensor], Any], value: Any, copies: dict[int, Any] | None = None) -> Any:
    """New containers and objects, around `change(tensor)` for each tensor, in the order of `leaves`."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PLAIN):
        return value
    return pytree.tree_map(functools.partial(_copy, change, {} if copies is None else copies), value)


def _copy(change: Callable[[Tensor], Any], copies: dict[int, Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _MUTABLE):
        return value.copy()
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if not is_copied(value):
        return value
    if id(value) not in copies:
        made = copies[id(value)] = _base(type(value)).__new__(type(value))
        for key, part in _parts(value).items():
            _set_part(made, key, map_held(change, part, copies))
    return copies[id(value)]


def comparable(leaf: Any) -> Any:
    """A leaf as a tensor or as a value that `==` compares. Ellipsis for one that is shared."""
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy()) if leaf.dtype.kind in "bif" else leaf.tolist()
    if isinstance(leaf, np.generic):
        return leaf.item()
    return leaf if isinstance(leaf, (Tensor, *PLAIN, set, torch.Size, enum.Enum)) else ...


def is_copied(value: Any) -> bool:
    """Whether `value` is an object of which each call gets its own copy."""
    return _can_copy(type(value)) and not _is_constant(value)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _can_copy(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names and package not in _CONTAINERS_OF_THE_STANDARD_LIBRARY:
        return False
    if issubclass(kind, nn.Module):
        return not issubclass(kind, torch.jit.ScriptModule)
    # A copy would release what the original still holds, and a function's attributes are not the call's.
    is_unfit = any("__del__" in vars(owner) or "__call__" in vars(owner) for owner in kind.__mro__)
    return _base(kind) in _BASES and not is_unfit and not issubclass(kind, enum.Enum)


def _base(kind: type) -> Any:
    """The class written in C that allocates its instances."""
    return next(k for k in kind.__mro__ if isinstance(vars(k).get("__new__"), BuiltinFunctionType))


def _is_constant(value: Any) -> bool:
    """Whether it has a name such as `Mode.FAST` and holds no tensor. Code may compare it by identity."""
    homes = vars(type(value)), getattr(sys.modules.get(type(value).__module__), "__dict__", {})
    is_named = any(each is value and name.isupper() for home in homes for name, each in home.items())
    return is_named and not tensors_in(_parts(value))


@functools.lru_cache(maxsize=1024)
def _members(kind: type, descriptor: type) -> dict[str, Any]:
    members = {name: each for owner in reversed(kind.__mro__) for name, each in vars(owner).items()}
    return {name: each for name, each in members.items() if type(each) is descriptor and name != "__dict__"}


def _parts(value: Any) -> dict[str, Any]:
    """Its attributes, but for cached properties, which would be stale beside other tensors."""
    kind: Any = type(value)
    cached = _members(kind, functools.cached_property)
    parts = {name: part for name, part in getattr(value, "__dict__", {}).items() if name not in cached}
    for name, slot in _members(kind, MemberDescriptorType).items():
        try:
            parts[name] = slot.__get__(value)
        except AttributeError:  # it is not set
            continue
    if isinstance(value, (dict, list)):
        parts[_ITEMS] = dict(value) if isinstance(value, dict) else list(value)
    return parts


def _set_part(made: Any, name: str, part: Any) -> None:
    if name == _ITEMS and isinstance(made, list):
        list.extend(made, part)
    elif name == _ITEMS:
        owner: Any = OrderedDict if isinstance(made, OrderedDict) else dict
        for key, item in part.items():
            owner.__setitem__(made, key, item)
    elif slot := _members(made.__class__, MemberDescriptorType).get(name):
        slot.__set__(made, part)
    else:
        vars(made)[name] = part
