"""The plots of a pull request's run, and report.html: the comment with no list cut short."""

import base64
import html
import io
from pathlib import Path

from markdown_it import MarkdownIt

from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store.files import write_atomically

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 64rem;
  margin: 1.5rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #ddd; padding: .25rem .6rem; text-align: left }
td:nth-child(n + 3) { white-space: nowrap }
pre { background: #f5f5f5; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere }
blockquote { margin: 1rem 0; padding-left: .8rem; border-left: 4px solid #e69f00 }
li, p { overflow-wrap: anywhere } img { max-width: 100% } summary { cursor: pointer; margin: .4rem 0 }
"""


def draw_plots(folder: Path, outcome: Outcome) -> dict[str, Path]:
    files = outcome.plot_files(folder)
    for op, file in files.items():
        from opbench.plots import added, changes

        rows = [
            changes.Changed(
                f"{c.backend}: {c.case}", c.base_us, c.head_us, c.ratio, c.low, c.high, c.pair_ratios
            )
            for c in outcome.changed
            if c.op == op
        ]
        figure = (
            changes.draw(op, rows, outcome.threshold) if rows else added.draw(op, _new_times(outcome, op))
        )
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        write_atomically(file, buffer.getvalue())
    return files


def _new_times(outcome: Outcome, op: str) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, float]] = {}
    for row in outcome.head_only:
        if row.op == op:
            times.setdefault(row.case, {})[row.backend] = row.head_us
    return times


def render(outcome: Outcome, plots: dict[str, Path]) -> str:
    embedded = {
        op: f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
        for op, file in plots.items()
    }
    body = MarkdownIt().enable("table").render(comment.render(outcome, embedded, limit=None))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'
        f"<title>{html.escape(comment.verdict(outcome))} · opbench</title>\n"
        f"<style>{_STYLE}</style>\n{body}</html>\n"
    )
