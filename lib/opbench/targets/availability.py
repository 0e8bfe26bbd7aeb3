"""`opbench.status`: which backends of which ops can run here, and why not."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opbench.errors import shorten
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.statuses import Cause
from opbench.targets.deaths import load_error
from opbench.targets.loading import builtin_ops
from opbench.targets.op_failures import IN_LOADING
from opbench.targets.resolving import LOAD_TIMEOUT, resolve_targets
from opbench.targets.target import NEEDS_GPU_TO_LOAD, Target

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["op", "backend", "available", "reason", "cause"]


def status(*targets: Any) -> "pd.DataFrame":
    """A row for each op and backend: `available`, and if not the `reason` and `cause`.

    Default: the built-in ops. Finding out imports and builds each backend.
    """
    import pandas as pd

    chosen = resolve_targets(list(targets) or list(builtin_ops()))
    return pd.DataFrame([row for target in chosen for row in rows_of(target)], columns=COLUMNS)


def rows_of(target: Target, timeout: float = LOAD_TIMEOUT) -> list[dict[str, Any]]:
    absent = [name for name, backend in target.backends.items() if backend.needs_gpu_to_load]
    rows = [(target.name, name, False, NEEDS_GPU_TO_LOAD, Cause.OTHER_DEVICE.value) for name in absent]
    remaining = [name for name in target.backends if name not in absent]
    isolate = target.proxy is None  # an op that this process already holds answers for this process
    while remaining:
        try:
            for reason, cause in run_in_worker(
                _failures, target, remaining[:], timeout=timeout, isolate=isolate, build_seconds=LOAD_TIMEOUT
            ):
                rows.append((target.name, remaining.pop(0), not reason, reason, cause))
        except WorkerDied as death:
            if death.phase == IN_LOADING:
                raise load_error(str(target.source), death) from None
            reason = f"while loading: {death.reason}"
            rows.append((target.name, remaining.pop(0), False, reason, death.cause.value))
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def _failures(target: Target, names: list[str]) -> Iterator[tuple[str, str]]:
    """Loads each backend, and yields the reason and cause of its failure, or empty texts."""
    backends = target.load().backends
    for name in names:
        backend = backends[name]
        backend.resolve()
        yield (shorten(backend.failure), backend.runner.cause.value) if backend.failure else ("", "")
