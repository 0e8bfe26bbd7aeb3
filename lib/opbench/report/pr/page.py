"""The plots of a pull request's run, and report.html: the comment with no list cut short."""

import html
from pathlib import Path

from markdown_it import MarkdownIt

from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store.files import write_atomically
from opbench.table import png_url, stylesheet


def draw_plots(folder: Path, outcome: Outcome) -> dict[str, Path]:
    files = outcome.plot_files(folder)
    for op, file in files.items():
        from opbench.plots import added, changes

        if rows := [change for change in outcome.changed if change.op == op]:
            write_atomically(file, changes.draw(op, rows, outcome.threshold).png())
        else:
            write_atomically(file, added.draw(op, _new_times(outcome, op)).png())
    return files


def _new_times(outcome: Outcome, op: str) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, float]] = {}
    for row in outcome.head_only:
        if row.op == op:
            times.setdefault(row.case, {})[row.backend] = row.head_us
    return times


def render(outcome: Outcome, plots: dict[str, Path]) -> str:
    embedded = {op: png_url(file.read_bytes()) for op, file in plots.items()}
    body = MarkdownIt().enable("table").render(comment.render(outcome, embedded, limit=None))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'
        f"<title>{html.escape(comment.verdict(outcome))} · opbench</title>\n"
        f"<style>{stylesheet(page=True)}</style>\n"
        f'<body class="opbench"><main class="comment">\n{body}</main></body></html>\n'
    )
