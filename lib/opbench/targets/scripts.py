"""Run a user's file: as a script, or as a module of its package if it has relative imports."""

import ast
import hashlib
import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from opbench.sources import hooks

_already_run: set[Path] = set()


def run_file(path: Path, text: bytes) -> ModuleType:
    """The module that `text`, the content of `path`, defines."""
    module = module_for(path)
    is_first_time = path not in _already_run
    _already_run.add(path)
    if package := module.__package__:
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        if is_first_time and "." not in path.stem:
            return importlib.import_module(name)  # the one to which the package's other files add backends
    hooks.note_running(path)
    exec(compile(text, str(path), "exec"), vars(module))
    return module


def module_for(path: Path) -> ModuleType:
    """An empty module for the file to run in, from which its imports work."""
    module = ModuleType(_private_name(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if levels := _levels_of_relative_imports(path):
        module.__package__ = _package_at(path.parent, levels)
    # As for a script, the file may import its neighbours. A package's modules must not hide others.
    sys.path.insert(len(sys.path) if levels else 0, str(path.parent))
    return module


def _private_name(path: Path) -> str:
    return f"opbench_target_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _levels_of_relative_imports(path: Path) -> int:
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _package_at(folder: Path, levels: int) -> str:
    """Make `folder` importable as a package at least `levels` deep, and return its name."""
    root = [folder, *folder.parents][:levels][-1]
    while (root.parent / "__init__.py").is_file() and root.parent != root:
        root = root.parent
    if str(root.parent) not in sys.path:
        sys.path.insert(0, str(root.parent))
    importlib.invalidate_caches()
    name = root.name if _imports_as_itself(root) else _import_privately(root)
    return ".".join([name, *folder.relative_to(root).parts])


def _imports_as_itself(root: Path) -> bool:
    """False where the folder's name is no module's name, or is taken, as by an installed copy."""
    if not root.name.isidentifier():
        return False
    if root.name in sys.modules:
        folders = getattr(sys.modules[root.name], "__path__", [])
    else:
        folders = getattr(find_spec(root.name), "submodule_search_locations", None) or []
    return [Path(folder).resolve() for folder in folders][:1] == [root.resolve()]


def _import_privately(root: Path) -> str:
    if (name := _private_name(root)) not in sys.modules:
        init = root / "__init__.py"
        spec = (init.is_file() and spec_from_file_location(name, init)) or ModuleSpec(name, None)
        spec.submodule_search_locations = [str(root)]
        package = sys.modules[name] = module_from_spec(spec)
        try:
            if init.is_file() and spec.loader:
                spec.loader.exec_module(package)
        except BaseException:
            del sys.modules[name]
            raise
    return name
