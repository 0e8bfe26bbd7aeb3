"""The private names of torch and Triton that opbench uses, each with the feature that is lost without it.

The modules of this package look them up with `private`. Nothing else in opbench spells one.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn


class MissingFeature(RuntimeError):
    """A feature needs a private name that this version of torch or Triton lacks."""


class Missing:
    """Stands for a name that is gone. It is false, `str` says why, and using it raises MissingFeature."""

    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        package = self._path.partition(".")[0]
        version = importlib.import_module(package).__version__
        return f"{self._feature} needs {self._path}, which {package} {version} does not have"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingFeature(str(self))

    __instancecheck__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


def private(path: str, feature: str) -> Any:
    """The object at a dotted `path`, or a `Missing` whose error names `feature`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path, feature)


def attribute(instance: Any, path: str, feature: str) -> Any:
    """The attribute of `instance` that ends the dotted `path`. Raises MissingFeature if it is gone."""
    name = path.rpartition(".")[2]
    return getattr(instance, name) if hasattr(instance, name) else Missing(path, feature)()


def why_missing(*found: Any) -> str:
    """The message for the first of these results of `private` that is gone. Empty when all exist."""
    return next((str(each) for each in found if type(each) is Missing), "")


def wrap(path: str, decorator: Callable[[Any], Any]) -> bool:
    """Replace the function at `path` with `decorator(function)`. False if it is gone."""
    if function := private(path, "patching"):
        owner, _, name = path.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, decorator(function))
    return bool(function)
