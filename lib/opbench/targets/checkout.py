"""Make a worker import a repository's code from another checkout of it, however that code is installed."""

import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import opbench
from opbench.dispatch import OpsProxy
from opbench.errors import UsageError, describe_error, find_name
from opbench.sources import hooks, journal
from opbench.sources.source import Source
from opbench.targets import loading
from opbench.targets.target import Target

# In opbench's own repository, these are under test. One version of the rest measures both sides.
_UNDER_TEST = ("opbench.ops", "opbench.jit")


def is_installed(path: str | Path) -> bool:
    """Whether this is among installed packages: the environment's, the system's or the user's."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


@dataclass(frozen=True)
class Checkout:
    repository: Path  # the working tree
    root: Path  # where this side's files lie: there, or in a copy
    journals: Path  # the folder in which its workers record the files that they use

    def holds(self, path: str | Path) -> bool:
        """Whether this is a file of the working tree, and not of an environment that lives inside it."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.repository) or is_installed(real):
            return False
        guests = (Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve(), self.root)
        return not any(self.repository in guest.parents and real.is_relative_to(guest) for guest in guests)

    def twin(self, path: str | Path) -> Path:
        """This side's copy of a path in the working tree. Any other path stays."""
        if not self.holds(path):
            return Path(path)
        return self.root / Path(os.path.realpath(path)).relative_to(self.repository)

    @property
    def holds_opbench(self) -> bool:
        return self.holds(opbench.__file__)

    def load(self, source: str) -> list[OpsProxy]:
        """The ops of a built-in's name, "module:attribute" or a file. Only for workers: it calls `enter`."""
        self.enter()
        os.environ[hooks.VARIABLE] = str(self._journal(source))
        hooks.watch()
        if ":" in source or loading.split_file_source(source):
            return loading.load_source(source)
        try:
            builtins = loading.builtin_ops()
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load opbench.ops: {describe_error(error)}") from error
        if loading.names_a_module(source, builtins):
            return loading.load_source(source)
        return [builtins[find_name("op", source, builtins)]]

    def sources_used(self, source: str | None) -> list[Source]:
        """What has been imported and compiled so far by the workers that loaded `source`."""
        return journal.read([self._journal(source)]) if source else []

    def _journal(self, source: str) -> Path:
        return self.journals / hashlib.sha256(os.fsencode(source)).hexdigest()

    def import_path(self) -> list[str]:
        """This process's `sys.path`, leading to this side's files."""
        # For packages that have since moved or gone; on both sides, so that an unchanged tree loads alike.
        entries = [*sys.path, str(self.repository), str(self.repository / "src")]
        return entries if self.root == self.repository else [str(self.twin(each or ".")) for each in entries]

    def enter(self) -> None:
        """Make this process import the repository's modules from this side. It cannot be undone."""
        _enter(self)


@dataclass(frozen=True)
class CheckoutTarget(Target):
    """A target whose workers load it from one side's files."""

    checkout: Checkout | None = None

    @classmethod
    def of(cls, target: Target, checkout: Checkout) -> "CheckoutTarget":
        values = {
            field.name: getattr(target, field.name) for field in fields(Target) if field.name != "proxy"
        }
        return cls(**values, proxy=None, checkout=checkout)

    def load(self) -> OpsProxy:
        assert self.checkout is not None and self.source is not None
        return self.checkout.load(self.source)[0]


@functools.cache
def _enter(checkout: Checkout) -> None:
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sys.path[:] = checkout.import_path()
    if checkout.root == checkout.repository:
        return
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    here = checkout.twin(Path.cwd())
    os.chdir(here if here.is_dir() else checkout.root)
    # torch keeps extensions by name alone, so each side would rebuild over the other's.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(checkout.root.parent / "torch_extensions")
    sys.meta_path.insert(0, _Redirect(checkout))
    importlib.invalidate_caches()
    if checkout.holds_opbench:
        _exchange_modules_under_test()


class _Redirect:
    """Redirects the imports that bypass `sys.path`, through the hooks and links of editable installs."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self.searching: set[str] = set()  # another hook may ask every hook in turn, too

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self.searching or (name.partition(".")[0] == "opbench" and not _is_under_test(name)):
            return None
        self.searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self.searching.remove(name)
        if spec and spec.has_location and spec.origin and self.checkout.holds(spec.origin):
            return self._twin(spec, self.checkout.twin(spec.origin))
        return spec

    def _twin(self, spec: ModuleSpec, file: Path) -> ModuleSpec | None:
        if file.is_file():
            return spec_from_file_location(spec.name, file)
        is_package = spec.submodule_search_locations is not None
        if found := PathFinder.find_spec(spec.name, [str(file.parents[is_package])]):
            return found  # a module that has become a package, or the reverse
        missing = f"this revision has no {file.relative_to(self.checkout.root)}"
        built = ", which has to be built" if file.name.endswith(tuple(EXTENSION_SUFFIXES)) else ""
        raise ModuleNotFoundError(missing + built, name=spec.name)


def _is_under_test(module: str) -> bool:
    return ".".join(module.split(".")[:2]) in _UNDER_TEST


def _exchange_modules_under_test() -> None:
    """Replace the imported `ops` and `jit` by this side's, so that emulation uses the ops' own `jit`."""
    for name in [name for name in sys.modules if _is_under_test(name)]:
        del sys.modules[name]
    for name in _UNDER_TEST:
        vars(opbench).pop(name.partition(".")[2], None)
    for module in [module for name, module in sys.modules.items() if name.startswith("opbench.")]:
        for attribute, value in list(vars(module).items()):
            vars(module)[attribute] = _counterpart(value)


def _counterpart(value: Any) -> Any:
    is_module = isinstance(value, ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", None) if callable(value) else None
    if not (isinstance(home, str) and _is_under_test(home)):
        return value
    try:
        package = importlib.import_module(".".join(home.split(".")[:2]))
        # By its public name where it has one, since the modules behind that may have moved.
        return getattr(package, value.__name__, value) if not is_module else importlib.import_module(home)
    except Exception:  # the ops will meet the same fault, and report it
        return value
