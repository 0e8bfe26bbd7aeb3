"""Wrap functions of the standard library so that the wrappers can be taken off while a kernel is timed."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Function = Callable[..., Any]

_replaced: list[tuple[Any, str, Function, Function]] = []  # the module, the name, the plain one, its wrapper


class LikeABuiltin:
    """Stands for one of `builtins`: it does not become a method in a class, and is pickled by name."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"builtins.{self.function.__name__}",)


def replace(paths: Sequence[str], decorator: Callable[[Function], Function]) -> Function:
    """Put `decorator(function)` in place of the one function that has these dotted names, and return it."""
    plain = pkgutil.resolve_name(paths[0])
    wrapper = decorator(plain)
    for path in paths:
        owner, _, name = path.rpartition(".")
        _replaced.append((module := pkgutil.resolve_name(owner), name, plain, wrapper))
        setattr(module, name, wrapper)
    return wrapper


@contextlib.contextmanager
def at_full_speed() -> Iterator[None]:
    """Put the plain functions back for the block, unless others have wrapped ours in turn."""
    ours = [each for each in _replaced if getattr(each[0], each[1]) is each[3]]
    for module, name, plain, _ in ours:
        setattr(module, name, plain)
    try:
        yield
    finally:
        for module, name, plain, wrapper in ours:
            if getattr(module, name) is plain:
                setattr(module, name, wrapper)
