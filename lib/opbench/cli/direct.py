"""`status`, `check` and `bench`: commands that call the library in this process, with no notebook."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from opbench.cli import arguments
from opbench.cli.arguments import Backends, Csv, Device, Dtypes, Seed, Shapes, Targets, Timeout, Variants
from opbench.harness.errors import UsageError, find_name
from opbench.harness.progress import with_progress
from opbench.suite import spelling

if TYPE_CHECKING:
    import pandas as pd


def status(
    targets: Annotated[
        list[str] | None, Argument(metavar="[TARGET]...", help="Default: the built-in ops.")
    ] = None,
) -> None:
    """Ops by backends: available, or why not."""
    from opbench.cli.terminal import print_table
    from opbench.harness import availability

    frame = availability.status(*targets or [])
    print_table(frame.assign(available=frame["available"].map({True: "yes", False: "no"})))


def check(
    targets: Targets,
    backend: Backends = None,
    dtype: Dtypes = None,
    device: Device = "auto",
    variant: Variants = None,
    probes: Annotated[str, Option(metavar="LEVEL", help="quick or full.")] = "full",
    probe: Annotated[list[str] | None, Option(help="Only this probe, or glob. Repeatable.")] = None,
    shape: Shapes = None,
    seed: Seed = 0,
    timeout: Timeout = "120",
    backward: Annotated[bool, Option(help="Check gradients.")] = True,
    huge: Annotated[bool, Option("--huge", help="Add GPU tensors above 2^31 elements.")] = False,
    artifacts: Annotated[
        Path | None, Option(metavar="DIR", help="For failing tensors. Default: a new temporary folder.")
    ] = None,
    isolate: Annotated[bool, Option(help="Run backends in workers; turn off under a debugger.")] = True,
    csv: Csv = None,
) -> None:
    """Validate each backend against the reference in float64.

    Shapes are checked beside the probes' own; with --probe, they are the shapes at which it runs.
    """
    from opbench.validation import CHECK_COLUMNS, CheckOptions, CheckReport, plan_checks, run_checks

    _require_writable(csv)
    common: dict[str, Any] = {
        "device": device,
        "probes": find_name("level of probes", probes, ["quick", "full"]),
        "only": probe or None,
        "seed": seed,
        "timeout": spelling.seconds(timeout),
        "backward": backward,
        "huge": huge,
        "artifacts": artifacts,
        "isolate": isolate,
    }
    selected = arguments.selections(targets, backend, dtype, shape, variant)
    work = [(target, CheckOptions(**chosen, **common)) for target, chosen in selected]
    plans = [plan_checks(target, options) for target, options in work]
    reports = []
    for (target, options), planned in zip(work, plans, strict=True):
        rows = run_checks(target, planned, options)
        reports.append(CheckReport(_collect(rows, len(planned), target.name, CHECK_COLUMNS)))
        print(reports[-1].summary())
    _save(csv, [report.frame for report in reports])
    raise Exit(0 if all(report.ok for report in reports) else 1)


def bench(
    targets: Targets,
    backend: Backends = None,
    dtype: Dtypes = None,
    device: Device = "auto",
    variant: Variants = None,
    shape: Shapes = None,
    direction: Annotated[list[str] | None, Option(help="forward or forward+backward. Repeatable.")] = None,
    clock: Annotated[list[str] | None, Option(help="Repeatable. Default: the device's own.")] = None,
    budget: Annotated[str | None, Option(metavar="SECONDS", help="Sampling time for a case.")] = None,
    compile_shapes: Annotated[
        int | None, Option(min=0, metavar="N", help="Shapes given to backends that compile each one.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="CPU threads.")] = None,
    cache: Annotated[str | None, Option(help="warm or cold, on the CPU.")] = None,
    seed: Seed = 0,
    timeout: Timeout = "120",
    csv: Csv = None,
) -> None:
    """Time the backends side by side."""
    from opbench.harness.cases import FAILURES
    from opbench.timing import TIMING_COLUMNS, TimingOptions, Timings, plan_timings, run_timings

    _require_writable(csv)
    given: dict[str, Any] = {
        "device": device,
        "directions": tuple(spelling.names(direction or [])) or None,
        "clocks": tuple(spelling.names(clock or [])) or None,
        "budget": budget and spelling.seconds(budget),
        "compile_shapes": compile_shapes,
        "threads": threads,
        "cache": cache,
        "seed": seed,
        "timeout": spelling.seconds(timeout),
    }
    common = {name: value for name, value in given.items() if value is not None}
    selected = arguments.selections(targets, backend, dtype, shape, variant)
    work = [(target, TimingOptions(**chosen, **common)) for target, chosen in selected]
    plans = [plan_timings(target, options) for target, options in work]
    frames = []
    for (target, options), planned in zip(work, plans, strict=True):
        frames.append(
            _collect(run_timings(target, planned, options), len(planned), target.name, TIMING_COLUMNS)
        )
        print(Timings(frames[-1]))
    _save(csv, frames)
    statuses = [set(frame["status"]) for frame in frames]
    raise Exit(0 if all("ok" in found and found.isdisjoint(FAILURES) for found in statuses) else 1)


def _collect(
    rows: Iterable[dict[str, Any]], total: int, op: str, columns: Mapping[str, Any]
) -> "pd.DataFrame":
    from opbench.store.tables import as_frame, type_names

    return as_frame(with_progress(rows, total, op), type_names(columns))


def _require_writable(path: str | None) -> None:
    """Found out now, not after minutes of work."""
    if path is not None:
        try:
            Path(path).open("a").close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _save(path: str | None, frames: list["pd.DataFrame"]) -> None:
    if path is not None:
        import pandas as pd

        from opbench.store.tables import as_csv

        frame = pd.concat(frames)
        Path(path).write_text(as_csv(frame.to_dict("records"), list(frame.columns)), encoding="utf-8")
