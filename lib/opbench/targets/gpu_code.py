"""Signs that a function holds GPU code, read from its bytecode and the objects that it names."""

import contextlib
import dis
import enum
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from opbench._compat import graphs, triton_loaded
from opbench._compat.cuda import on_cuda_extension
from opbench.dispatch import REFERENCE, OpsProxy
from opbench.jit import CudaKernel
from opbench.jit.emulator.patching import patched
from opbench.targets.foreign import is_proxy
from opbench.virtual.extensions import loading

_GPU_WORDS = re.compile(r"cuda|triton", re.IGNORECASE)
_LIBRARIES = {"torch", "numpy", "opbench", "scipy", *sys.stdlib_module_names}  # never looked into
_ENTRY_POINTS = ("__init__", "__call__", "forward", "backward")
_MOST_OBJECTS = 2000


class Sign(enum.IntEnum):
    NONE = 0
    POSSIBLE = 1  # it speaks of CUDA, or goes through something that cannot be read: only a call can tell
    NEARBY = 2  # it names a table or an object that holds a kernel, perhaps for another backend
    KERNEL = 3  # it, or a function that it calls by name, names a Triton or CUDA kernel


def backend_signs(proxy: OpsProxy, files: Iterable[Path]) -> dict[str, Sign]:
    """The sign of GPU code in each backend of an op from `files`, except the built-in backends."""
    texts = (file.read_text(errors="replace") for file in files)
    shared = sign_of(proxy.spec.inputs, proxy._pytorch_fallback)
    shared = min(Sign.POSSIBLE, max(shared, Sign(any(map(_GPU_WORDS.search, texts)))))
    signs = {}
    for name, backend in proxy.backends.items():
        own = [proxy._pytorch_fallback] if name == REFERENCE else [code for code in backend.origins if code]
        modules = [str(getattr(getattr(code, "func", code), "__module__", "")) for code in own]
        if backend.compiles_per_shape or any(module.startswith("opbench.ops.") for module in modules):
            continue
        signs[name] = max(shared, sign_of(*own), Sign(backend.devices == ("cuda",)))
    return signs


@contextlib.contextmanager
def gpu_queries() -> Iterator[list[str]]:
    """Lists the modules, other than torch's and opbench's own, that ask whether there is a GPU.

    A CUDA extension that is to be built counts as one.
    """
    askers: list[str] = []

    def note_extension(options: dict[str, Any], build: Callable[[], Any]) -> Any:
        askers.append(options["name"])
        return build()

    on_cuda_extension(note_extension)

    def watched(function: Callable[[], Any]) -> Callable[[], Any]:
        @functools.wraps(function)
        def call() -> Any:
            if not _is_library(module := sys._getframe(1).f_globals.get("__name__")):
                askers.append(str(module))
            return function()

        return call

    queries = [(torch.cuda, "is_available"), (torch.cuda, "device_count")]
    queries += [(torch.accelerator, "is_available"), (torch.accelerator, "device_count")]
    with patched((owner, name, watched(getattr(owner, name))) for owner, name in queries):
        yield askers


def sign_of(*functions: Any) -> Sign:
    found = Sign.NONE
    for count, (value, certainty) in enumerate(reached_from(*functions)):
        if count == _MOST_OBJECTS:
            return max(found, Sign.POSSIBLE)
        with contextlib.suppress(Exception):
            found = max(found, min(certainty, _own_sign(value)))
        if found == Sign.KERNEL:
            break
    return found


def reached_from(*functions: Any) -> Iterator[tuple[Any, Sign]]:
    """The objects that a call of these may reach, up to a limit, each with the most that it can prove."""
    seen: dict[Any, Any] = {}
    waiting: list[tuple[Any, tuple[str, ...], Sign]] = [(each, (), Sign.KERNEL) for each in functions]
    while waiting and len(seen) <= _MOST_OBJECTS:
        value, names, certainty = waiting.pop()
        if (key := (id(value), names, certainty)) in seen:
            continue
        seen[key] = value
        yield value, certainty
        with contextlib.suppress(Exception):  # a lazy module or an unfilled cell may raise anything
            waiting += [(item, used, min(certainty, limit)) for item, used, limit in _named_by(value, names)]


def _own_sign(value: Any) -> Sign:
    if isinstance(value, CudaKernel) or triton_loaded.is_kernel(value):
        return Sign.KERNEL
    if isinstance(value, ModuleType) and loading.has_built(value):  # a CUDA extension
        return Sign.KERNEL
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        words = [word for word in _words(value.__code__) if word != value.__doc__]
        is_opaque = {"torch", "ops"} <= set(words) or any(
            not _is_library(name) for name in _imports(value.__code__)
        )
        return Sign(is_opaque or any(map(_GPU_WORDS.search, words)))
    if isinstance(value, torch.Tensor):
        return Sign(value.is_cuda)
    if isinstance(value, (str, torch.device)):
        return Sign(str(value).startswith("cuda"))
    is_operator = type(value).__module__ in graphs.OPERATOR_MODULES
    return Sign(is_operator or (is_proxy(value) and not _is_library(type(value).__module__)))


def _named_by(value: Any, names: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...], Sign]]:
    """What a call of `value` may reach, the names that lead on from there, and the most that it proves."""
    if isinstance(value, functools.partial):
        reached = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        reached, names = [value.__self__], (value.__name__, *_words(value.__func__.__code__))
    elif isinstance(value, FunctionType):
        names = tuple(_words(value.__code__))
        reached = [cell.cell_contents for cell in value.__closure__ or ()]  # a decorator's function, too
        if not _is_library(value.__module__):
            reached += [value.__globals__[name] for name in names if name in value.__globals__]
    elif isinstance(value, ModuleType):
        reached = [] if _is_library(value.__name__) else [vars(value).get(name) for name in names]
    elif isinstance(value, type):
        owners = [vars(owner) for owner in value.__mro__ if not _is_library(owner.__module__)]
        members = [owner.get(name) for owner in owners for name in (*names, *_ENTRY_POINTS)]
        reached = [getattr(member, "__func__", member) for member in members]
    else:
        limit = Sign.POSSIBLE if is_proxy(value) else Sign.NEARBY
        yield from ((item, names, limit) for item in _contents(value))
        reached = [] if is_proxy(value) else [type(value), getattr(value, "__wrapped__", None)]
    yield from ((item, names, Sign.KERNEL) for item in reached if item is not None)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, (dict, list, tuple)):
        return list(value.values() if isinstance(value, dict) else value)[:_MOST_OBJECTS]
    if isinstance(value, torch.nn.Module):
        return [*value.children(), *value.parameters(recurse=False)]
    return [] if _is_library(type(value).__module__) else list(getattr(value, "__dict__", {}).values())


def _words(code: CodeType) -> Iterator[str]:
    """The names and strings in `code`, and in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _imports(code: CodeType) -> Iterator[str]:
    return (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
