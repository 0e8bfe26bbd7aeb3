"""Run folders -> plots, HTML and Markdown. Nothing here measures anything."""

from typing import TYPE_CHECKING

from opbench.store.files import write_atomically

if TYPE_CHECKING:
    from opbench.store import Run


def write_report(run: "Run") -> None:
    """Write plots/*.png, report.html and summary.md into the run's folder."""
    from opbench.report import figures, markdown, page

    drawn = figures.of_run(run)
    write_atomically(run.path / "summary.md", markdown.render(run, drawn))
    write_atomically(run.path / "report.html", page.render(run, drawn))
