"""The columns that say which code a timing measured, for the tuning entry that may be made of it."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opbench.dispatch import Backend, OpsProxy
from opbench.dispatch import sources as registered
from opbench.sources import closure, record, source
from opbench.sources.places import Place, place_of
from opbench.sources.source import CELL, EXECUTOR, FILE, PACKAGE, Source, digest
from opbench.targets.gpu_code import reached_from
from opbench.timing.rows import Row


def identify(proxy: OpsProxy, backend: Backend) -> Row:
    """Call it once the backend has run, in the process where it did."""
    with record.recording():
        found = set(_sources(proxy, backend))
    return {
        "descriptor": backend.descriptor.to_json(),
        "fingerprint": source.fingerprint(backend.name, found),
        "sources": source.dumps(found),
    }


def _sources(proxy: OpsProxy, backend: Backend) -> Iterator[Source]:
    yield Source(PACKAGE, "torch", str(torch.__version__))
    yield Source(EXECUTOR, backend.executor, registered.executor_version(backend))
    functions = list(registered.functions_of(proxy, backend).values())
    functions += _layers(backend.kernel)
    reached = [value for value, _ in reached_from(*functions) if type(value) is not Backend]
    reached += map(registered.unwrapped, functions)
    codes = [code for value in reached if (code := _code_of(value))]
    roles = registered.files_by_role(proxy, backend)
    roots = {record.absolute(path) for path in (*roles.values(), *registered.declared_files(backend))}
    files = closure.with_dependencies(
        roots
        | {record.absolute(code.co_filename) for code in codes}
        | set(filter(None, map(_file_of_module, reached)))
        | closure.asked_for_by(backend, [*reached, *codes])
    )
    # The package that holds the op may be reinstalled under the same version, so its files count too.
    packages = {record.modules.get(file, "").partition(".")[0] for file in roots} - {""}
    for file in files:
        is_own = file in roots or record.modules.get(file, "").partition(".")[0] in packages
        for each in record.describe(file, by_content=is_own):
            its_roles = [role for role, path in roles.items() if record.absolute(path) == each.name]
            yield from [replace(each, role=role) for role in its_roles] or [each]
    for role, path in roles.items():
        if record.absolute(path) not in files and place_of(str(path)) is Place.LOCAL:  # a cell, or generated
            yield Source(FILE, str(path), digest(path), role=role)
    for value in reached:
        if _is_helper_in_a_cell(value):
            yield Source(CELL, value.__name__, digest(Path(value.__code__.co_filename)))


def _layers(kernel: Any) -> Iterator[Any]:
    """A loaded kernel, and those inside its transform and its gradient rule."""
    while kernel is not None:
        yield kernel
        is_wrapper = type(kernel).__module__.startswith("opbench.dispatch.")
        kernel = vars(kernel).get("kernel") if is_wrapper else None


def _code_of(value: Any) -> Any:
    function = value.__func__ if isinstance(value, MethodType) else value
    return function.__code__ if isinstance(function, FunctionType) else None


def _file_of_module(value: Any) -> str:
    """The file of a module, or of a compiled function's."""
    if isinstance(value, BuiltinFunctionType):
        value = sys.modules.get(value.__module__)
    return record.file_of_module(value) if issubclass(type(value), ModuleType) else ""


def _is_helper_in_a_cell(value: Any) -> bool:
    if not isinstance(value, FunctionType) or value.__module__ != "__main__" or value.__name__ == "_":
        return False
    return value.__qualname__.isidentifier() and not Path(value.__code__.co_filename).exists()
