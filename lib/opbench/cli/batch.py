"""`run` and `report`: commands that make and read run folders."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from opbench.harness.errors import UsageError, find_name

if TYPE_CHECKING:
    from opbench.store import Run


def run(
    params: Annotated[
        str | None, Argument(help="A params file, or a bundled one: quick (the default), pr or nightly.")
    ] = None,
    results: Annotated[
        Path | None, Option(metavar="DIR", help="Where the run's folder is made. Default: results.")
    ] = None,
    engine: Annotated[str | None, Option(help="local (the default) or slurm.")] = None,
    resume: Annotated[
        Path | None,
        Option(metavar="RUN", help="Do what this run lacks. For a results folder: its newest run."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the resolved plan and stop.")] = False,
) -> None:
    """Validate and time through papermill, into a run folder with a report."""
    from opbench.suite import driver

    engine = engine and find_name("engine", engine, ["local", "slurm"])
    if resume is not None and (results is not None or dry_run):
        raise UsageError("--resume continues a run in its own folder; it takes no --results or --dry-run")
    if dry_run:
        print(driver.describe(params or "quick", engine or "local"))
        return
    try:
        if resume is None:
            ending = driver.start(params or "quick", results or Path("results"), engine or "local")
        else:
            ending = driver.resume(resume, params, engine)
    except driver.UnfinishedFolder as error:
        print(error, file=sys.stderr)
        raise Exit(1) from None
    _print_ending(ending.run)
    raise Exit(128 + ending.signal if ending.signal else 0 if ending.run.ok else 1)


def report(
    run: Annotated[Path, Argument(help="A run folder.")] = Path("results/latest"),
) -> None:
    """Write a run's report again, from the rows that it holds now."""
    from opbench.report import write_report
    from opbench.store import load_run

    loaded = load_run(run)
    try:
        write_report(loaded)
    except OSError as error:
        raise UsageError(f"cannot write the report in {loaded.path}: {error.strerror}") from None
    _print_ending(loaded)
    raise Exit(0 if loaded.ok else 1)


def _print_ending(run: "Run") -> None:
    from opbench.cli.terminal import print_table
    from opbench.report import findings

    print()
    print_table(findings.overview(run.checks, run.timings, run.missing))
    print()
    print(*findings.in_words(run), sep="\n")
    if (run.path / "report.html").exists():
        print(f"Report: {run.path / 'report.html'}")
