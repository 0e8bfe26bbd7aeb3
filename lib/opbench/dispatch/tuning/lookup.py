"""The loaded tuning table, which puts a measured winner ahead of the default order."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import cache, sources
from opbench.dispatch.backend import Backend, needs_gradient
from opbench.dispatch.call_sites import stack_level
from opbench.dispatch.devices import device_name
from opbench.dispatch.fingerprints import fingerprint
from opbench.dispatch.interface import Op
from opbench.dispatch.signatures import bind, signature_of
from opbench.dispatch.tuning.table import Entry, bucket, contiguous, read_entries
from opbench.tensors import tensors_in

VARIABLE = "OPBENCH_TUNING"
COMPILED_SHAPES = 2


class TuningWarning(RuntimeWarning):
    """Entries of a tuning table are ignored."""


class _Table:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.by_op: dict[str, dict[tuple[str, str, str], Entry]] = {}
        self._said: set[str] = set()
        self._compiled: dict[int, set[Any]] = {}
        self._verdicts: weakref.WeakKeyDictionary[Backend, dict[Any, str]] = weakref.WeakKeyDictionary()
        entries = read_entries(path) if path else []
        present = _hardware_here({entry.device for entry in entries})
        for entry in entries:
            if entry.hardware in present:
                self.by_op.setdefault(entry.op, {})[entry.hardware, entry.direction, entry.bucket] = entry
            else:
                self.warn_once(f"the entries for {entry.hardware} are ignored: this machine has none")

    def admits(self, entry: Entry, tensors: list[Tensor]) -> bool:
        """Whether these are among the entry's first few shapes. Varying lengths would compile without end."""
        layout = tuple((t.shape, t.stride() if t.layout is torch.strided else None) for t in tensors)
        with _lock:
            seen = self._compiled.setdefault(id(entry), set())
            if len(seen) < COMPILED_SHAPES:
                seen.add(layout)
            return layout in seen

    def why_stale(self, proxy: Op, entry: Entry) -> str:
        """Why the entry no longer holds, if so. Files are read once for each backend and fingerprint."""
        for name in (str(entry.descriptor), entry.default):
            if (backend := proxy.backends.get(name)) is None:
                return f"it no longer has the backend {name}"
            verdicts = self._verdicts.setdefault(backend, {})
            if (key := (entry.fingerprints.get(name), sources.executor_version(backend))) not in verdicts:
                verdicts[key] = _why_changed(proxy, backend, entry)
            if verdicts[key]:
                return verdicts[key]
        return ""

    def warn_once(self, text: str) -> None:
        with _lock:
            first = text not in self._said
            self._said.add(text)
        if first:
            warnings.warn(f"{self.path}: {text}", TuningWarning, stacklevel=stack_level())


_lock = threading.RLock()
_table: _Table | None = None
_ignored: ContextVar[bool] = ContextVar("opbench_untuned", default=False)


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Use the table that `opbench tune` wrote, in place of any other. None uses none. Compiles nothing."""
    global _table
    with _lock:
        _table = _Table(None if path is None else Path(path).expanduser())
    cache.forget_all()


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Ignore the table within the block, so that `explain` gives the default. Cached calls still use it."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)


def has_entries(proxy: Op) -> bool:
    return proxy.name in (_table or _from_environment()).by_op


def entry_for(proxy: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Entry | None:
    """The table's entry for this call, if the kernels that it compared are still the same."""
    if _ignored.get():
        return None
    table = _table or _from_environment()
    if not (entries := table.by_op.get(proxy.name)):
        return None
    tensors = tensors_in((args, dict(kwargs)))
    if not tensors or tensors[0].device.type not in ("cpu", "cuda") or not _has_sizes(tensors):
        return None
    direction = "forward+backward" if needs_gradient(tensors) else "forward"
    hardware, own = device_name(str(tensors[0].device)), bucket_of(proxy, args, kwargs)
    entry = entries.get((hardware, direction, own)) or entries.get((hardware, direction, contiguous(own)))
    if entry and str(entry.descriptor) == entry.default:  # measured on this layout, and nothing beat it
        return None
    if entry and (problem := table.why_stale(proxy, entry)):
        table.warn_once(f"entries for {proxy.name} are ignored: {problem}; run opbench tune on a new run")
        return None
    if (
        entry
        and proxy.backends[str(entry.descriptor)].compiles_per_shape
        and not table.admits(entry, tensors)
    ):
        return None
    return entry


def bucket_of(proxy: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """Name the bucket of a call, by the op's own `bucket` if it has one."""
    if signature := signature_of(proxy._pytorch_fallback):
        with contextlib.suppress(TypeError):  # the kernel will say what is wrong with the call
            args, kwargs = bind(signature, args, kwargs)
    if proxy.spec.bucket:
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # likewise
            return str(proxy.spec.bucket(*args, **kwargs))
    return bucket(args, kwargs)


def _has_sizes(tensors: list[Tensor]) -> bool:
    return all(not t.is_nested and all(type(size) is int for size in t.shape) for t in tensors)


def _why_changed(proxy: Op, backend: Backend, entry: Entry) -> str:
    if recorded := entry.sources.get(backend.name):
        change = next(sources.changes_since(recorded, proxy, backend), "")
        return change and f"{backend.name} is not what was timed: {change}"
    if fingerprint(proxy, backend) == entry.fingerprints.get(backend.name):
        return ""
    return f"the source or version of {backend.name} has changed"


def _from_environment() -> _Table:
    global _table
    with _lock:
        if _table is None:
            path = os.environ.get(VARIABLE)
            try:
                _table = _Table(Path(path).expanduser() if path else None)
            except ValueError as error:
                raise ValueError(f"{VARIABLE}: {error}") from None
        return _table


def _hardware_here(devices: set[str]) -> set[str]:
    # Asking a card's name starts CUDA, which a process that will fork must not do needlessly.
    gpus = torch.cuda.device_count() if "cuda" in devices and torch.cuda.is_available() else 0
    return (
        {device_name("cpu"), *(device_name(f"cuda:{index}") for index in range(gpus))} if devices else set()
    )
