"""What every figure shares: set-up, one colour a backend, and labels that stay text."""

import io
import textwrap
import zlib
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from opbench.text import printable

INK = "#222222"
MUTED = "#666666"
GRID = "#e6e6e6"
DPI = 130

# Okabe and Ito's palette for the usual backends and Paul Tol's muted one for the rest. Both are made for
# colour-blind readers, and the marker repeats what the colour says.
_USUAL = {
    "pytorch": ("#555555", "o"),
    "torch_compile": ("#E69F00", "s"),
    "torch_native": ("#8C564B", "h"),
    "triton": ("#009E73", "^"),
    "cuda_inline": ("#D55E00", "v"),
    "cpp": ("#0072B2", "D"),
    "external_accel": ("#CC79A7", "P"),
    "candidate": ("#56B4E9", "X"),
}
_OTHER_COLOURS = ("#332288", "#44AA99", "#882255", "#999933", "#AA4499", "#117733", "#CC6677")
_OTHER_MARKERS = ("<", ">", "p", "h", "d", "*")


class NotebookFigure(Figure):
    """A figure that Jupyter shows although pyplot has never heard of it."""

    def png(self, **options: Any) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", **options)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def backend_colour(name: str) -> str:
    """A colour that depends on the name alone, so it is the same in all figures, runs and processes."""
    return _USUAL[name][0] if name in _USUAL else _OTHER_COLOURS[_digest(name) % len(_OTHER_COLOURS)]


def backend_look(name: Any) -> dict[str, Any]:
    marker = _USUAL[name][1] if name in _USUAL else _OTHER_MARKERS[_digest(name) % len(_OTHER_MARKERS)]
    return {"color": backend_colour(name), "marker": marker}


def backend_handle(name: str, **look: Any) -> Line2D:
    """An entry of a legend. The space keeps matplotlib from hiding a name that starts with an underscore."""
    return Line2D([], [], label=f" {plain(name, 30)}", **backend_look(name) | look)


def _digest(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def plain(text: object, limit: int = 80) -> str:
    """A user's text as a label: one line, of bounded length, and never read as mathematics."""
    return printable(str(text), limit).replace("$", r"\$")


def new_figure(
    title: str, subtitle: str = "", note: str = "", *, size: tuple[float, float] = (7.0, 4.2)
) -> NotebookFigure:
    """An empty figure of `size` inches with a heading. Its texts go through `plain`."""
    figure = NotebookFigure(figsize=size, dpi=DPI, facecolor="white")
    FigureCanvasAgg(figure)
    width, height = size
    lines = [
        line
        for text in (subtitle, note)
        for line in textwrap.wrap(text, int(width * 14), max_lines=3, placeholder=" …")
    ]
    heading = 0.46 + 0.16 * len(lines) if lines else 0.4
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - heading / height), h_pad=0.06, w_pad=0.08)
    left = 0.12 / width
    title, subtitle = plain(title, int(width * 10)), "\n".join(plain(line, len(line)) for line in lines)
    figure.text(left, 1 - 0.1 / height, title, va="top", size=12, weight="bold", color=INK)
    figure.text(left, 1 - 0.36 / height, subtitle, va="top", size=8.5, color=MUTED)
    return figure


def style_axes(axes: Axes) -> Axes:
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#aaaaaa")
    axes.tick_params(which="both", color="#aaaaaa", labelcolor=INK, labelsize=8.5)
    axes.grid(color=GRID, linewidth=0.7)
    axes.set_axisbelow(True)
    return axes


def message_figure(title: str, message: str) -> NotebookFigure:
    """Stands in for a plot when there is nothing to draw, and says why."""
    figure = new_figure(title, size=(7.0, 1.5))
    figure.text(0.5, 0.3, plain(message, 100), ha="center", va="center", size=9.5, color=MUTED)
    return figure
