"""`opbench.capture`: record the calls that a model makes of each op."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from opbench.dispatch import OpsProxy, recording
from opbench.dispatch.backend import needs_gradient
from opbench.dispatch.torch_library.calls import autocast_dtype
from opbench.errors import UsageError
from opbench.models import params_file, replay
from opbench.models.signatures import CallCounts, CallSignature, describe_leaves, in_words
from opbench.models.sources import OpSource, source_of
from opbench.targets.calls import leaves_of
from opbench.tensors import tensors_in
from opbench.text import first_few
from opbench.validation import CheckReport

NOTHING = (
    "no op was called. Route a Hugging Face model through the ops with opbench.swap(model), "
    "or torch's own functions with opbench.replacing(...)"
)


@dataclass(repr=False)
class Capture:
    """The calls recorded by `opbench.capture`, filled while its block runs."""

    _keep: int
    _counts: dict[CallSignature, CallCounts] = field(default_factory=dict)
    _sources: dict[OpsProxy, OpSource | None] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each kind of call, in the order first made."""
        rows = [
            (key.proxy.name, counted.count, key.device, key.direction, in_words(dict(key.leaves)))
            for key, counted in self._counts.items()
        ]
        return pd.DataFrame(rows, columns=["op", "count", "device", "direction", "arguments"])

    def write(self, path: str | os.PathLike[str], /, **params: Any) -> list[str]:
        """Write a params file of the calls and `params`. Returns, and warns of, what is not reproduced."""
        notes = params_file.write(Path(path).expanduser(), self._recorded(), self._sources, params)
        for note in notes:
            warnings.warn(f"not reproduced: {note}", stacklevel=2)
        return notes

    def check(self, **options: Any) -> CheckReport:
        """Check each backend on the arguments that were kept. Takes the options of `opbench.check`."""
        if not self._keep:
            raise UsageError("no arguments were kept; capture with keep=N, for N calls of each kind")
        return replay.check(self._recorded(), options)

    def _recorded(self) -> dict[CallSignature, CallCounts]:
        if not self._counts:
            raise UsageError(NOTHING)
        return dict(self._counts)

    def _record(self, proxy: OpsProxy, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool) -> Any:
        try:
            leaves = leaves_of(proxy, args, kwargs)
        except TypeError:  # the op will say what is wrong with the call
            return proxy._dispatch(*args, **kwargs)
        tensors = tensors_in(leaves)
        device = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
        wanted = tuple(name for name, leaf in leaves.items() if needs_gradient(tensors_in(leaf)))
        key = CallSignature(
            proxy, device, tuple(describe_leaves(leaves).items()), wanted, autocast_dtype(device)
        )
        # Before the call, which may write to its arguments.
        is_kept = len(self._counts.get(key, CallCounts()).examples) < self._keep
        example = replay.copy_of(proxy, args, kwargs) if is_kept else None
        result = proxy._dispatch(*args, **kwargs)
        with self._lock:
            counted = self._counts.setdefault(key, CallCounts())
            counted.count += 1
            counted.traced |= traced
            counted.examples += [] if example is None else [example]
            if proxy not in self._sources:  # now, while a script is still the main module
                self._sources[proxy] = source_of(proxy)
        if wanted and (node := next((t.grad_fn for t in tensors_in(result) if t.grad_fn), None)):
            node.register_prehook(counted.count_backward)
        return result

    def __repr__(self) -> str:
        lines = [
            f"{t.count:>7,} x {k.proxy.name}({in_words(dict(k.leaves))})" for k, t in self._counts.items()
        ]
        return "\n".join(first_few(lines, 40, "; see .frame")) or f"Nothing was captured: {NOTHING}."


def capture(*, keep: int = 0) -> contextlib.AbstractContextManager[Capture]:
    """A `with` block that records the calls of every op, on every thread. It changes no result.

    Args:
        keep: copy the arguments of this many calls of each kind, for `.check()`.
    """
    if type(keep) is not int or keep < 0:
        raise UsageError(f"keep must be a number of calls from 0 up, not {keep!r}")
    return _capturing(Capture(keep))


@contextlib.contextmanager
def _capturing(captured: Capture) -> Iterator[Capture]:
    with recording.listening(captured._record):
        yield captured
