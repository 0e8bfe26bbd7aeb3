"""A run's plots, as PNG files in its folder."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

import opbench
from opbench.errors import describe_error
from opbench.report import profiles, savings
from opbench.report.history import HistoryReport
from opbench.store import Run, ranking
from opbench.store.files import slug, write_atomically
from opbench.validation.grouping import records

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Draw = Callable[[pd.DataFrame], "Figure"]

_SIGNATURE = "drawn by opbench"


@dataclass(frozen=True)
class Plot:
    op: str
    table: str
    name: str
    file: Path | None
    problem: str = ""  # why there is no file


def of_run(run: Run, earlier: HistoryReport | None = None) -> list[Plot]:
    """Draw and save all of a run's plots. Timing plots hold only the backends that passed."""
    if run.checks.empty and run.timings.empty:
        return []
    from opbench.plots import checks, timings

    ranked = ranking.compared(run.checks, run.timings, run.missing)
    wanted: list[tuple[str, pd.DataFrame, tuple[Draw, ...]]] = [
        ("checks", run.checks[run.checks["backend"] != ""], (checks.matrix, checks.margins)),
        ("timings", ranked, (timings.speedup, timings.latency, timings.roofline, timings.distribution)),
        ("profiles", run.profiles[run.profiles["arguments"] != ""], (traffic,)),
        ("profiles", run.profiles[run.profiles["source"] != ""], (hot_lines,)),
    ]
    plots = [
        _plot(op, table, draw.__name__, partial(saved, run.path, draw, rows))
        for table, frame, draws in wanted
        for op, rows in frame.groupby("op", sort=False)
        for draw in draws
    ]
    plots += _one_pass(run)
    plots += _history_plots(run, earlier) if earlier else []
    for stale in set((run.path / "plots").glob("*.png")) - {plot.file for plot in plots}:
        if _SIGNATURE.encode() in stale.read_bytes():  # not a user's own plot
            stale.unlink()
    return plots


def traffic(calls: pd.DataFrame) -> "Figure":
    from opbench.plots.profiles import traffic

    return traffic(calls, profiles.frame_of(records(calls), "arguments"))


def hot_lines(calls: pd.DataFrame) -> "Figure":
    from opbench.plots.profiles import hot_lines

    return hot_lines(*(profiles.frame_of(records(calls), name) for name in ("source", "lines", "findings")))


def _one_pass(run: Run) -> list[Plot]:
    from opbench.plots.savings import one_pass

    if (found := savings.of_run(run)) is None or found.frame.empty:
        return []
    file = run.path / "plots" / "pass.png"
    return [_plot("", "pass", "pass", lambda: _write(file, one_pass(found.by_op), _SIGNATURE))]


def _history_plots(run: Run, earlier: HistoryReport) -> list[Plot]:
    def save(op: str, name: str, draw: Callable[[str], "Figure"]) -> Path:
        return _write(_file(run.path, op, name), draw(op), _SIGNATURE)

    wanted = (
        ("nights", earlier.times_figure, earlier.history.times),
        ("errors", earlier.errors_figure, earlier.history.errors),
    )
    return [
        _plot(op, "history", name, partial(save, op, name, draw))
        for name, draw, series in wanted
        for op in series.keys["op"][series.is_current & (series.lengths > 1)].unique()
    ]


def _plot(op: str, table: str, name: str, save: Callable[[], Path]) -> Plot:
    try:
        return Plot(op, table, name, save())
    except OSError:
        raise
    except Exception as error:  # a plot that cannot be drawn must not cost the report
        return Plot(op, table, name, None, describe_error(error))


def saved(folder: Path, draw: Draw, rows: pd.DataFrame) -> Path:
    """The file of `draw(rows)`, for one op. A notebook and the report share one drawing of the same rows."""
    file = _file(folder, rows["op"].iloc[0], draw.__name__)
    content = rows.drop(columns="samples_us", errors="ignore").to_csv(index=False)
    stamp = f"{_SIGNATURE} {opbench.__version__} {hashlib.sha256(content.encode()).hexdigest()[:16]}"
    return file if file.exists() and stamp.encode() in file.read_bytes() else _write(file, draw(rows), stamp)


def _file(folder: Path, op: str, name: str) -> Path:
    return folder / "plots" / f"{slug(op)}-{slug(name)}.png"


def _write(file: Path, figure: "Figure", stamp: str) -> Path:
    """Save as a PNG with a palette, which takes a third of the bytes: a run keeps each plot three times."""
    from PIL import Image, PngImagePlugin

    drawn, small, about = io.BytesIO(), io.BytesIO(), PngImagePlugin.PngInfo()
    figure.savefig(drawn, format="png", pil_kwargs={"compress_level": 0})
    about.add_text("Software", stamp)
    image = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(small, format="png", pnginfo=about)
    write_atomically(file, small.getvalue())
    return file
