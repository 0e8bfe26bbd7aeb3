"""A run's plots, as PNG files in its folder."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

import opbench
from opbench.harness.errors import describe_error
from opbench.store import Run, ranking
from opbench.store.files import slug, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Draw = Callable[[pd.DataFrame], "Figure"]

_MARK = "drawn by opbench"


@dataclass(frozen=True)
class Plot:
    op: str
    table: str
    name: str
    file: Path | None
    problem: str = ""  # why there is no file


def of_run(run: Run) -> list[Plot]:
    """Timing plots hold only the backends that passed."""
    if run.checks.empty and run.timings.empty:
        return []
    from opbench.plots import checks, timings

    ranked = ranking.ranked(run.checks, run.timings, run.missing)
    wanted: list[tuple[str, pd.DataFrame, tuple[Draw, ...]]] = [
        ("checks", run.checks, (checks.matrix, checks.margins)),
        ("timings", ranked, (timings.speedup, timings.latency, timings.roofline, timings.distribution)),
    ]
    plots = [
        _plot(run.path, table, draw, rows)
        for table, frame, draws in wanted
        for _, rows in frame.groupby("op", sort=False)
        for draw in draws
    ]
    for stale in set((run.path / "plots").glob("*.png")) - {plot.file for plot in plots}:
        if _MARK.encode() in stale.read_bytes():  # ours, of rows that no longer rank; not a user's own plot
            stale.unlink()
    return plots


def _plot(folder: Path, table: str, draw: Draw, rows: pd.DataFrame) -> Plot:
    op = rows["op"].iloc[0]
    try:
        return Plot(op, table, draw.__name__, saved(folder, draw, rows))
    except OSError:
        raise
    except Exception as error:  # a plot that cannot be drawn must not cost the report
        return Plot(op, table, draw.__name__, None, describe_error(error))


def saved(folder: Path, draw: Draw, rows: pd.DataFrame) -> Path:
    """The file of `draw(rows)`, for one op. A notebook and the report share one drawing of the same rows."""
    file = folder / "plots" / f"{slug(rows['op'].iloc[0])}-{slug(draw.__name__)}.png"
    content = rows.drop(columns="samples_us", errors="ignore").to_csv(index=False)
    stamp = f"{_MARK} {opbench.__version__} {hashlib.sha256(content.encode()).hexdigest()[:16]}"
    if not (file.exists() and stamp.encode() in file.read_bytes()):
        buffer = io.BytesIO()
        draw(rows).savefig(buffer, format="png", metadata={"Software": stamp})
        write_atomically(file, buffer.getvalue())
    return file
