"""`opbench.status`: which backends of which ops can run here, and why not."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opbench.harness.errors import shorten
from opbench.harness.loading import builtin_ops
from opbench.harness.targets import LOAD_TIMEOUT, Target, resolve_targets
from opbench.harness.workers import WorkerDied, run_in_worker

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["op", "backend", "available", "reason"]


def status(*targets: Any) -> "pd.DataFrame":
    """A row for each op and backend: `available`, and if not the `reason`. Default: the built-in ops.

    Finding out imports and builds each backend.
    """
    import pandas as pd

    rows = []
    for target in resolve_targets(list(targets) or list(builtin_ops())):
        remaining = list(target.backends)
        while remaining:
            try:
                # An op that this process already holds answers for this process.
                isolate = target.proxy is None
                for reason in run_in_worker(
                    _failures, target, remaining[:], timeout=LOAD_TIMEOUT, isolate=isolate
                ):
                    rows.append((target.name, remaining.pop(0), not reason, reason))
            except WorkerDied as death:
                rows.append((target.name, remaining.pop(0), False, f"while loading: {death.reason}"))
    return pd.DataFrame(rows, columns=COLUMNS)


def _failures(target: Target, names: list[str]) -> Iterator[str]:
    backends = target.load().backends
    for name in names:
        backends[name].resolve()
        yield shorten(backends[name].failure or "")
