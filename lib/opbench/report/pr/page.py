"""The plots of a pull request's run, and report.html: the comment with no list cut short."""

import base64
import html
import io
from pathlib import Path

from markdown_it import MarkdownIt

from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store.files import write_atomically
from opbench.table import stylesheet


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
        f"<style>{stylesheet(page=True)}</style>\n"
        f'<body class="opbench"><main class="comment">\n{body}</main></body></html>\n'
    )
