"""From the record, all the files that one backend depends on."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from opbench.sources import record
from opbench.sources.places import Place, place_of
from opbench.sources.source import read


def asked_for_by(backend: Any, reached: Iterable[Any]) -> set[str]:
    """What was loaded for `backend`, or for anyone by the code and the kernels that it has `reached`."""
    files = set(record.by_owner.get(backend, ()))
    kernels = {id(owner): asked for owner, asked in record.by_owner.items()}
    for value in reached:
        files |= kernels.get(id(value), set())
        for code in _with_inner_code(value) if isinstance(value, CodeType) else ():
            by_backend = record.by_function.get(record.function_of(code), {})
            # A function may keep what it loaded for an earlier backend. One that imports for this backend
            # too, as a loader that takes a module's name does, has shown which modules this one needs.
            has_imported = any(file in record.modules for file in by_backend.get(id(backend), ()))
            for asked in by_backend.values():
                files |= {file for file in asked if not (has_imported and file in record.modules)}
    return files


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def with_dependencies(files: Iterable[str]) -> set[str]:
    """Those of `files` that count, what their bodies loaded, and so on."""
    found: set[str] = set()
    packages: set[str] = set()
    waiting = list(files)
    names = {record.file_of_module(module): name for name, module in list(sys.modules.items())}
    while waiting:
        file = waiting.pop()
        if file in found or not record.add(file, _importable(file, names), is_read_now=False):
            continue
        found.add(file)
        waiting += _loaded_by(file)
        parts = record.modules.get(file, "").split(".")
        for package in record.add_modules(".".join(parts[:end]) for end in range(1, len(parts))):
            # The user's __init__.py may import every op of the project, but it may also load their binary.
            packages.add(package)
            is_installed = place_of(package) is Place.INSTALLED
            waiting += [each for each in _loaded_by(package) if is_installed or not each.endswith(".py")]
    return found | packages


def _importable(file: str, names: dict[str, str]) -> str:
    """The name of a file's module, unless it was loaded by its path under some other name."""
    name, path = names.get(file, ""), Path(file)
    stem = path.parent.name if path.name == "__init__.py" else path.name.partition(".")[0]
    return name if name.rpartition(".")[2] == stem else ""


def _loaded_by(file: str) -> set[str]:
    if file in record.by_module:
        return record.by_module[file]
    if not file.endswith(".py") or place_of(file) is Place.INSTALLED:
        return set()
    module = record.modules.get(file, "")
    package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
    imports = _imports_in_body(read(Path(file)), package)
    return set(record.add_modules(name for each in imports for name in record.named_by_import(*each)))


@functools.cache
def _imports_in_body(text: bytes, package: str) -> list[tuple[str, list[str]]]:
    """Each module and its members. This is for a body that ran before the watch began, as in a notebook."""
    found: list[tuple[str, list[str]]] = []
    with contextlib.suppress(SyntaxError, ValueError, ImportError):
        waiting: list[ast.AST] = [ast.parse(text)]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Import):
                found += [(alias.name, []) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                name = resolve_name("." * node.level + (node.module or ""), package)
                found.append((name, [alias.name for alias in node.names]))
            elif not isinstance(node, (ast.FunctionDef, ast.expr)):
                waiting += ast.iter_child_nodes(node)
    return found
