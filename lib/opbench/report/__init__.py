"""Run folders -> plots, HTML and Markdown. Nothing here measures anything."""

from opbench.store import Run
from opbench.store.files import write_atomically


def write_report(run: Run) -> None:
    """Write plots/*.png, report.html and summary.md into the run's folder. It reads the runs beside it."""
    from opbench.report import figures, page, pr, recent_changes, summary

    if run.meta.get("kind") == "pr":
        pr.write(run)
        return
    found = recent_changes.of_run(run)
    drawn = figures.of_run(run, found.earlier)
    write_atomically(run.path / "summary.md", summary.render(run, drawn, found))
    write_atomically(run.path / "report.html", page.render(run, drawn, found))
