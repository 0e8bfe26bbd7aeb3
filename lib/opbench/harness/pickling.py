"""Pickle a job for a fresh process, with the objects that cloudpickle alone gets wrong."""

import importlib
import io
import linecache
import sys
from typing import Any

import cloudpickle

from opbench.dispatch import REFERENCE, Backend, OpsProxy


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpsProxy):
            return _reduce_proxy(value)
        jit = sys.modules.get("triton.runtime.jit")
        if jit and isinstance(value, jit.JITFunction):
            return _reduce_triton_kernel(value)
        return super().reducer_override(value)


def _importable(value: Any, module: str, name: str) -> bool:
    home = sys.modules.get(module)
    return (
        module != "__main__" and bool(getattr(home, "__spec__", None)) and getattr(home, name, None) is value
    )


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _reduce_proxy(proxy: OpsProxy) -> Any:
    name = getattr(proxy, "__qualname__", "")
    if not _importable(proxy, proxy.__module__, name):
        return object.__new__, (type(proxy),), proxy.__getstate__()
    # Importing the op brings back its own backends, but not those that a notebook or script added.
    package = proxy.__module__.partition(".")[0]
    added = [
        b
        for b in proxy.backends.values()
        if b.name != REFERENCE and _package_of(b) not in (package, "opbench")
    ]
    return _imported, (proxy.__module__, name), added, None, None, _add_backends


def _package_of(backend: Backend) -> str:
    code = getattr(backend.loader, "kernel", backend.loader)
    code = getattr(code, "func", code)
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _add_backends(proxy: OpsProxy, backends: list[Backend]) -> None:
    for backend in backends:
        proxy._add(backend)


def _reduce_triton_kernel(kernel: Any) -> Any:
    function = kernel.fn
    if _importable(kernel, function.__module__, function.__name__):
        return _imported, (function.__module__, function.__name__)
    filename = function.__code__.co_filename
    return _rebuild_triton_kernel, (
        function,
        filename,
        linecache.getlines(filename),
        kernel.do_not_specialize,
    )


def _rebuild_triton_kernel(function: Any, filename: str, lines: list[str], do_not_specialize: Any) -> Any:
    import triton

    # Triton reads a kernel's source, and a notebook cell is not a file.
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)  # cloudpickle may drop it
    return triton.jit(function, do_not_specialize=do_not_specialize)
