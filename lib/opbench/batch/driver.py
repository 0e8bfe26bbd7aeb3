"""A run from start to end: validate, plan, run the jobs, seal the folder, report."""

import contextlib
import json
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import yaml

from opbench.batch import provenance, resuming
from opbench.batch.local import LocalEngine
from opbench.batch.progress import Progress
from opbench.errors import LoadError, UsageError, os_error_means
from opbench.params import bundled, resolving
from opbench.params.plan import Plan, RunConfig, make_plan
from opbench.process.signals import Interrupted, signals_raise
from opbench.report import write_report
from opbench.report.findings import first_line, resume_command
from opbench.store import Run, load_run, writing
from opbench.store.journal import Journal
from opbench.text import plural, printable

# Each phase ends before the next begins: a timing needs its device to itself, and the checks' verdicts.
# A profile's trace holds times too.
PHASES = (("checks", "availability"), ("timings",), ("profiles",), (None,))
_MIXED = "Code changed while the run went on, so rows may mix versions"


class Engine(Protocol):
    def plan(self, config: RunConfig) -> Plan: ...
    def run(
        self, folder: Path, meta: dict[str, Any], jobs: list[dict[str, Any]], progress: Progress
    ) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Ending:
    run: Run
    signal: int = 0  # the one that stopped it


def start(given: str | Path, results: Path, engine_name: str = "local", strict: bool = False) -> Ending:
    """Run the params file `given`, into a new folder in `results`."""
    file = resolving.locate(given).resolve()
    config = _load(given, strict, survives=(LoadError,))
    with signals_raise(), contextlib.closing(_engine(engine_name, config, results)) as engine:
        plan = engine.plan(config)
        is_bundled = file.parent == bundled.folder("params")
        meta: dict[str, Any] = {
            "params_file": file.stem if is_bundled else str(file),
            "params": config.params,
        }
        meta |= provenance.commit(Path.cwd() if is_bundled else file.parent)
        meta |= {"engine": engine_name, "cwd": str(Path.cwd()), "code": provenance.digests(config.params)}
        meta |= {"strict_flag": True} if strict else {}
        meta |= {"unused_params": list(config.unused.values())} if config.unused else {}
        folder = writing.new_folder(results)
        with _locked(folder):
            with os_error_means(f"cannot write in {folder}"):
                writing.begin(folder, meta | plan.meta, plan.keys)
                write_report(load_run(folder))  # all that a SIGKILL leaves: a page that says "incomplete"
            return _run_jobs(load_run(folder), engine)


def resume(
    path: Path, given: str | None = None, engine_name: str | None = None, strict: bool = False
) -> Ending:
    """Make the rows that the run at `path` lacks."""
    run = load_run(resuming.find_run(path))
    if run.meta.get("kind") == "pr":
        raise UsageError(f"{run.path} was made by `opbench pr`, which cannot be resumed; run it again")
    with signals_raise(), _locked(run.path):
        run = load_run(run.path)
        config = resuming.unchanged_config(run, given, strict)
        if advice := resuming.about_failed_ops(run):
            print(printable(advice), file=sys.stderr)
        if run.complete:
            print(f"{run.path} is complete: nothing to run.", file=sys.stderr)
            newest = resuming.find_run(run.path.parent)
            if newest.name > run.path.name and newest.parent == run.path.parent:
                print(f"There is a newer run: {newest}", file=sys.stderr)
            return Ending(_finish(run, run.meta["notes"]))
        engine = _engine(engine_name or run.meta["engine"], config, run.path.parent)
        with contextlib.closing(engine):
            resuming.require_same_machine(run, engine.plan(config))
            run.meta["params"]["workers"] = config.params["workers"]
            return _run_jobs(run, engine)


def describe(given: str | Path, engine_name: str = "local", strict: bool = False) -> str:
    """The resolved params and the jobs, as YAML."""
    config = _load(given, strict)
    shown: dict[str, Any] = {"params": config.params}
    if engine_name == "local":  # under Slurm the rows depend on a node's device
        meta = make_plan(config).meta
        shown |= {"device": meta["device"], "rows": {job["name"]: job["planned"] for job in meta["jobs"]}}
    unshared = json.loads(json.dumps(shown))  # YAML would write a repeated list as an alias
    return yaml.safe_dump(unshared, sort_keys=False, default_flow_style=None, width=110).strip()


def _load(given: str | Path, strict: bool, survives: resolving.Errors = ()) -> RunConfig:
    config = resolving.load(given, strict, survives=survives)
    for warning in config.unused.values():
        print(f"warning: {warning}", file=sys.stderr)
    for source, failure in config.unloaded.items():
        print(printable(f"Going on without {source}: {first_line(failure.reason)}"), file=sys.stderr)
    return config


def _engine(name: str, config: RunConfig, results: Path) -> Engine:
    if name == "local":
        return LocalEngine()
    from opbench.batch.slurm import SlurmEngine

    return SlurmEngine(config.params, results)


def _run_jobs(run: Run, engine: Engine) -> Ending:
    todo = [job for job in run.meta["jobs"] if job["name"] in run.unfinished]
    notes, stopped_by = [], 0
    with contextlib.closing(Progress(run.path, run.meta["jobs"])) as progress:
        progress.say(f"Run {run.path}: {plural(len(todo), 'job')} on {run.meta['device']}")
        try:
            for tables in PHASES:
                if jobs := [job for table in tables for job in todo if job["table"] == table]:
                    jobs.sort(key=lambda job: -job["planned"])  # so that no long job starts last
                    engine.run(run.path, run.meta, jobs, progress)
        except Interrupted as interruption:
            stopped_by = interruption.number
            notes.append(f"Stopped by {signal.Signals(stopped_by).name}.")
        except (OSError, UsageError) as error:
            notes.append(f"Stopped: {error}")
        under_way = None if notes else (engine, progress)
        notes += [*_code_changes(run), *run.meta.get("unused_params", [])]
        return Ending(_finish(run, notes, under_way), stopped_by)


def _code_changes(run: Run) -> list[str]:
    """Notes on code that changed during the run. Those of earlier attempts stay, as their rows do."""
    notes = [note for note in run.meta["notes"] if note.startswith(_MIXED)]
    with resuming.in_its_directory(run):
        changed = list(dict.fromkeys([*provenance.changed_code(run), *provenance.mixed_code(run)]))
    return list(dict.fromkeys([*notes, f"{_MIXED}: {', '.join(changed)}."])) if changed else notes


def _finish(run: Run, notes: list[str], under_way: tuple[Engine, Progress] | None = None) -> Run:
    """Seal the folder and write the report: by its notebook while the run is `under_way`, else directly."""
    try:
        if not run.complete:
            run = writing.seal(run.path, notes)
        if not (under_way and _report_by_notebook(run, *under_way)):
            write_report(run)
        writing.point_latest(run.path)
    except OSError as error:
        again = resume_command(run)
        raise UnfinishedFolder(
            "\n".join(
                [*notes, f"Cannot finish {run.path}: {error}", f"Its finished rows are kept. Then: {again}"]
            )
        ) from None
    return run


class UnfinishedFolder(Exception):
    """The tables or the report could not be written."""


def _report_by_notebook(run: Run, engine: Engine, progress: Progress) -> bool:
    local = engine if isinstance(engine, LocalEngine) else LocalEngine()
    with contextlib.suppress(Interrupted), contextlib.closing(local):
        local.run(run.path, run.meta | {"device": "cpu"}, [{"name": "report", "table": None}], progress)
    outcome = Journal(run.path, "report").outcome()
    return outcome is not None and not outcome["problem"]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with os_error_means(f"cannot write in {folder}"):
            is_ours = held.enter_context(writing.locked(folder / ".lock", wait=False))
        if not is_ours:
            raise UsageError(f"{folder} is still running in another process")
        yield
