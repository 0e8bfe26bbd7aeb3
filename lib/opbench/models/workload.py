"""`opbench.capture`: the calls that a model makes of each op."""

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
from opbench.models import activations, params_file
from opbench.models.observed import Kind, Tally, in_words, observe
from opbench.models.sources import Source, source_of
from opbench.targets.calls import leaves_of
from opbench.tensors import tensors_in
from opbench.validation import CheckReport

NOTHING = (
    "no op was called. Route a Hugging Face model through the ops with opbench.swap(model), "
    "or torch's own functions with opbench.replacing(...)"
)


@dataclass(repr=False)
class Capture:
    """Filled while the block of `opbench.capture` runs."""

    _keep: int
    _tallies: dict[Kind, Tally] = field(default_factory=dict)
    _sources: dict[OpsProxy, Source | None] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each kind of call, in the order first made."""
        rows = [
            (kind.proxy.name, tally.count, kind.device, kind.direction, in_words(dict(kind.leaves)))
            for kind, tally in self._tallies.items()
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
        return activations.check(self._recorded(), options)

    def _recorded(self) -> dict[Kind, Tally]:
        if not self._tallies:
            raise UsageError(NOTHING)
        return dict(self._tallies)

    def _hear(self, proxy: OpsProxy, args: tuple[Any, ...], kwargs: dict[str, Any], traced: bool) -> Any:
        try:
            leaves = leaves_of(proxy, args, kwargs)
        except TypeError:  # the op will say what is wrong with the call
            return proxy._dispatch(*args, **kwargs)
        tensors = tensors_in(leaves)
        device = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
        wanted = tuple(name for name, leaf in leaves.items() if needs_gradient(tensors_in(leaf)))
        kind = Kind(proxy, device, tuple(observe(leaves).items()), wanted, autocast_dtype(device))
        # Before the call, which may write to its arguments.
        is_kept = len(self._tallies.get(kind, Tally()).examples) < self._keep
        example = activations.copy_of(proxy, args, kwargs) if is_kept else None
        result = proxy._dispatch(*args, **kwargs)
        with self._lock:
            tally = self._tallies.setdefault(kind, Tally())
            tally.count += 1
            tally.traced |= traced
            tally.examples += [] if example is None else [example]
            if proxy not in self._sources:  # now, while a script is still the main module
                self._sources[proxy] = source_of(proxy)
        if wanted and (node := next((t.grad_fn for t in tensors_in(result) if t.grad_fn), None)):
            node.register_prehook(tally.count_backward)
        return result

    def __repr__(self) -> str:
        lines = [
            f"{t.count:>7,} x {k.proxy.name}({in_words(dict(k.leaves))})" for k, t in self._tallies.items()
        ]
        rest = [f"and {len(lines) - 40:,} more; see .frame"] if len(lines) > 40 else []
        return "\n".join(lines[:40] + rest) or f"Nothing was captured: {NOTHING}."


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
    with recording.listening(captured._hear):
        yield captured
