"""The files that a backend is registered from, and whether its recorded sources have changed."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opbench.dispatch.backend import Backend
from opbench.dispatch.executors import registry
from opbench.dispatch.interface import Op
from opbench.sources import changes
from opbench.sources.places import COUNTED, place_of
from opbench.sources.source import CELL, EXECUTOR, Source, digest, sources_under

_ROLES = ("reference", "kernel", "transform", "gradient", "training_kernel")


def functions_of(proxy: Op, backend: Backend) -> dict[str, Any]:
    """The reference and the functions that the backend was registered with, by role."""
    functions = zip(_ROLES, (proxy._pytorch_fallback, *backend.origins), strict=False)
    return {role: function for role, function in functions if function is not None}


def files_by_role(proxy: Op, backend: Backend) -> dict[str, Path]:
    files = {role: file_of(function) for role, function in functions_of(proxy, backend).items()}
    return {role: file for role, file in files.items() if file}


def declared_files(backend: Backend) -> list[Path]:
    """Those that the option `sources` names."""
    return [file for path in backend.sources for file in (sources_under(path) or [path])]


def executor_version(backend: Backend) -> str:
    executor = registry.known.get(backend.executor)
    return executor.version if executor else ""


def file_of(function: Any) -> Path | None:
    code = getattr(function := unwrapped(function), "__code__", None)
    code = code or getattr(type(function).__call__, "__code__", None)
    return Path(code.co_filename) if code else None


def unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


def changes_since(recorded: Sequence[Source], proxy: Op, backend: Backend) -> Iterator[str]:
    """Each difference between the backend as it was recorded and as it would load now, in words."""
    files = files_by_role(proxy, backend)
    yield from changes.anywhere(recorded, files)
    roles, names = {each.role for each in recorded}, {Path(each.name).name for each in recorded}
    new = [file for role, file in files.items() if role not in roles and place_of(str(file)) in COUNTED]
    new += [file for file in declared_files(backend) if file.name not in names and file.is_file()]
    yield from (f"{file} is new" for file in new)
    spaces = [getattr(unwrapped(each), "__globals__", {}) for each in functions_of(proxy, backend).values()]
    for source in recorded:
        if source.kind == EXECUTOR and (now := executor_version(backend)) != source.version:
            yield f"the executor {source.name} was version {source.version!r}, is {now!r}"
        elif source.kind == CELL:
            cells = (file_of(space[source.name]) for space in spaces if source.name in space)
            if (cell := next(cells, None)) and digest(cell) != source.version:
                yield f"the cell that defines {source.name} has changed"
