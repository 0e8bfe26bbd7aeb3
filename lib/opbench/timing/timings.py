"""`opbench.bench` and what it returns."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from opbench.errors import UsageError, find_name, unknown
from opbench.machine import cards
from opbench.plots.files import File, saved
from opbench.progress import with_progress
from opbench.targets.resolving import resolve_targets
from opbench.targets.sizes import shapes_by_op
from opbench.timing import baselines, display
from opbench.timing.options import TimingOptions
from opbench.timing.plan import TIMING_KEY, plan_timings
from opbench.timing.rows import TIMING_COLUMNS, Row
from opbench.timing.run import run_timings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PLOTS = ("latency", "speedup", "roofline", "distribution")


class Timings:
    """What `opbench.bench` returns. `frame` has a row for each backend, case, direction and clock."""

    def __init__(self, frame: "pd.DataFrame") -> None:
        self.frame = frame
        self._unusable_gpu = cards.unusable_gpu()

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> "Timings":
        import pandas as pd

        frame = pd.DataFrame(list(rows), columns=list(TIMING_COLUMNS))
        types = {float: "float64", int: "Int64", bool: "bool"}
        return cls(
            frame.astype({name: types[kind] for name, kind in TIMING_COLUMNS.items() if kind in types})
        )

    def plot(self, kind: str = "latency", op: str | None = None, *, save: File | None = None) -> "Figure":
        """`kind`: latency, speedup, roofline or distribution. Name the `op` if there are several.

        `save` also writes the figure to this .png, .svg or .pdf file.
        """
        from opbench.plots import timings

        draw = getattr(timings, find_name("plot", kind, PLOTS))
        ops = list(self.frame["op"].unique())
        if op is None and len(ops) > 1:
            raise UsageError(f"these timings are of several ops; choose one with op=: {', '.join(ops)}")
        rows = self.frame if op is None else self.frame[self.frame["op"] == find_name("op", op, ops)]
        return saved(draw(baselines.among(rows)), save)

    def __repr__(self) -> str:
        return display.as_text(self.frame, self._unusable_gpu)

    def _repr_html_(self) -> str:
        return display.as_html(self.frame, self._unusable_gpu)


def bench(
    target: Any,
    candidate: Any = None,
    *,
    inputs: Any = None,
    **options: Any,
) -> Timings:
    """Time every backend of an op side by side, checking its answers before, during and after.

    Args:
        target, candidate, inputs: as for `opbench.check`.
        shapes: a grid such as {"rows": [1, 4096], "cols": 2048}, or a list of grids.
        backends, dtypes: default: all. `pytorch` is always measured. The table and the plot lead with the
            speed-up over the fastest of it, `torch_native` and `torch_compile`, of those that were timed.
        variants: as {"interleave": [False, True]}. Default: the first value of each.
        device: auto, cpu, cuda or cuda:N. On `virtual`, every row is skipped.
        directions: forward (the default), forward+backward, or both.
        clocks: wall, and on a GPU device, graph and kernel. Default: all that it has but kernel.
        budget: seconds of sampling a case, direction and clock, shared by the backends. Default: 1.
        margin: an interval within this share of the baseline is `same`. Default: 0.02.
        cache: warm, or cold to empty the caches before each call on the wall clock.
        threads: torch's thread count. Default: as it is, or fewer while the CPU is busy.
        compile_shapes: how many shapes a backend such as `torch_compile` gets; None for all. Default: 8.
        timeout: seconds that one call may take, compilation included. Default: 120.
        seed: the seed of the inputs and the order of samples.
        isolate: False runs in this process, for a debugger. A crash then ends the process.

    Returns:
        `Timings`, which print as a table, and have a `.frame` and a `.plot()`.
    """
    known = [field.name for field in dataclasses.fields(TimingOptions)]
    for name in options.keys() - set(known):
        raise unknown("option of bench", name, known)
    chosen = TimingOptions(**options)
    targets = resolve_targets(target, candidate, inputs=inputs, timeout=chosen.timeout)
    grids = shapes_by_op(chosen.shapes, (each.name for each in targets))
    work = [(each, dataclasses.replace(chosen, shapes=grids[each.name])) for each in targets]
    plans = [(each, plan_timings(each, own), own) for each, own in work]
    rows = (row for each, planned, own in plans for row in run_timings(each, planned, own))
    keys = [_key(item.key()) for _, planned, _ in plans for item in planned]
    with contextlib.closing(rows):
        by_key = {_key(row): row for row in with_progress(rows, len(keys), "timing")}
    return Timings.from_rows(by_key[key] for key in keys)


def _key(row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in TIMING_KEY)
