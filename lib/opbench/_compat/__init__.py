"""The private names of torch and Triton that opbench uses, each with what is lost when it is gone.

Look a name up with `private`, in a module of this package. Nothing else in opbench spells one.
"""

import importlib
import pkgutil
from typing import Any, NoReturn


class MissingFeature(RuntimeError):
    """A feature needs a private name that this version of torch or Triton lacks."""


class Missing:
    """Stands for a name that is gone. It is false, and using it raises MissingFeature."""

    def __init__(self, path: str, feature: str) -> None:
        self._path, self._feature = path, feature

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        package = self._path.partition(".")[0]
        version = importlib.import_module(package).__version__
        raise MissingFeature(f"{self._feature} needs {self._path}, which {package} {version} does not have")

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
