"""Read the parameters of the bundled notebooks, and produce and show their rows.

In a run, rows go to the run folder as they are made. On its own, a notebook keeps them in memory.
"""

import ast
import contextlib
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Image, display

from opbench.batch import failed_ops, measuring
from opbench.errors import UsageError, find_name, unknown
from opbench.params import loader, parsers, plan, resolving
from opbench.params.plan import RunConfig
from opbench.params.user_notebooks import assigned_names
from opbench.progress import with_progress
from opbench.report import figures, findings
from opbench.store import Run, load_run, ranking, tables
from opbench.table import element, notebook_html
from opbench.validation.grouping import by_cause, records
from opbench.workbench.frames import show_whole_tables

_INJECTED = "# Parameters\n"  # how papermill begins its cell
_JOB_PARAMETERS = ("params", "run_folder", "job")
_KEYS = {
    "availability": ("ops",),
    "checks": ("ops", *plan.SHARED_KEYS, *plan.CHECK_KEYS),
    "timings": ("ops", *plan.SHARED_KEYS, *plan.TIMING_KEYS),
    "profiles": ("ops", *plan.SHARED_KEYS, *plan.PROFILE_KEYS),
}


class Study:
    """Plans, produces and plots the rows of one `table`, from the parameters in a notebook's `namespace`."""

    def __init__(self, table: str, namespace: Mapping[str, Any]) -> None:
        given = parameters(namespace, (*_KEYS[table], *_JOB_PARAMETERS))
        file, folder, self.job = (given.pop(name) for name in _JOB_PARAMETERS)
        if bool(folder) != bool(self.job):
            raise UsageError("run_folder and job are set together, by `opbench run`; leave both out")
        self.folder = Path(folder) if folder else None
        self.table = table
        values = parsed({name: value for name, value in given.items() if value is not None})
        if self.folder is not None and file is None:
            self.config = _config_of_job(self.folder, values, is_profile=table == "profiles")
        else:
            self.config = _config(file, values, is_profile=table == "profiles")
        _warn_of_unused(self.config, values)
        show_whole_tables()

    def plan(self) -> pd.DataFrame:
        """The number of planned rows, by op, backend and dtype."""
        keys = pd.DataFrame(key for t in self.config.targets for key in self.config.keys(self.table, t))
        return keys.groupby(["op", "backend", "dtype"], sort=False).size().unstack(fill_value=0, sort=False)

    def run(self) -> pd.DataFrame:
        if self.folder is None:
            return self._measure(self.config, self.table)
        rows = measuring.record_missing(self.config, self.table, self.folder, self.job)
        return _frame(rows, self.table)

    def checks_behind(self, timings: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """The run's checks and missing rows. Outside a run, quick checks of the backends that were timed."""
        if self.folder is not None:
            run = load_run(self.folder)
            return run.checks[run.checks["op"].isin(timings["op"])], run.missing
        timed = timings[timings["status"] == "ok"]
        chosen: dict[str, Any] = {"backends": list(set(timed["backend"])), "probes": "quick", "on_cpu": None}
        chosen |= {name: {} for name in ("shapes", "check_shapes", "calls")}
        targets = [target for target in self.config.targets if target.name in set(timed["op"])]
        return self._measure(RunConfig(self.config.params_here() | chosen, targets), "checks"), None

    def show_failures(self, checks: pd.DataFrame, timings: pd.DataFrame) -> None:
        """Show each cause of failure with its case, its reason and a command that reproduces it."""
        failed = [
            findings.Problem(group, stage)
            for stage, rows in (("validation", checks), ("timing", timings))
            for group in by_cause(records(ranking.failures(rows)))
            if group.fails
        ]
        if texts := [_failure_in_words(problem) for problem in failed]:
            shown = notebook_html(*(element("pre", text, "failure lines") for text in texts))
            display({"text/plain": "\n".join(texts), "text/html": shown}, raw=True)

    def show_winners(self, ranked: pd.DataFrame) -> None:
        """Show each case's fastest backend. What all cases share stands above the table."""
        if (best := findings.fastest(ranked)).empty:
            print("No timing could be ranked.")
            return
        shared = [name for name in ranking.TIMED_CASE if name in best and best[name].nunique() == 1]
        print(*(value for name in shared if (value := best[name].iloc[0]) != "default"), sep=", ")
        display(best.drop(columns=[name for name in best if name in shared or not any(best[name])]))

    def with_whole_paths(self, checks: pd.DataFrame) -> pd.DataFrame:
        """`checks` with full paths in `artifact`. A run stores them relative to its folder."""
        return checks.assign(
            artifact=[name and str((self.folder or Path()) / name) for name in checks["artifact"]]
        )

    def plot(self, draw: figures.Draw, rows: pd.DataFrame) -> None:
        """Show `draw` for each op in `rows`."""
        for _, own in rows.groupby("op", sort=False):
            display(Image(figures.saved(self.folder, draw, own).read_bytes()) if self.folder else draw(own))

    def _measure(self, config: RunConfig, table: str) -> pd.DataFrame:
        total = sum(len(config.keys(table, target)) for target in config.targets)
        return _frame(list(with_progress(measuring.produce(config, table, {}), total, table)), table)


def _failure_in_words(problem: findings.Problem) -> str:
    row = problem.group.first
    details = {
        "first at": problem.case,
        "reason": problem.gist,
        "shrunk to": row.get("shrunk_shape"),
        "reproduce": row.get("reproduce"),
    }
    return "\n".join([problem.title, *(f"    {name}: {text}" for name, text in details.items() if text)])


def _frame(rows: list[dict[str, Any]], table: str) -> pd.DataFrame:
    return tables.as_frame(rows, plan.layout(table)["columns"])


def parameters(namespace: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """The values of the `known` parameters.

    Raises on an unknown one from papermill, which would only warn. One that is typed into the parameters
    cell gets a warning, since the user's own cells may read it.
    """
    values = {name: namespace.get(name) for name in known}
    injected = [cell for cell in namespace.get("In", []) if cell.startswith(_INJECTED)]
    for spelled in assigned_names(injected[-1]) if injected else []:
        values[find_name("parameter", spelled, known)] = namespace[spelled]
    for name in _typed_names(namespace.get("In", []), known):
        if name not in known:
            _warn(f"opbench ignores the {unknown('parameter', name, known)}")
    return values


def _typed_names(cells: list[str], known: tuple[str, ...]) -> list[str]:
    """What the parameters cell sets and does not read itself.

    A kernel sees no tags, so this takes the latest cell that only assigns, and sets most of `known`.
    """
    for cell in (cell for cell in reversed(cells[:-1]) if not cell.startswith(_INJECTED)):
        try:
            tree = ast.parse(cell)
        except SyntaxError:
            continue
        if all(isinstance(statement, ast.Assign) for statement in tree.body):
            names = assigned_names(cell)
            if 2 * len(set(names) & set(known)) > len(known):
                read = {
                    n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
                }
                return [name for name in names if name not in read]
    return []


def read(given: Mapping[str, Any], name: str, parse: Callable[[Any], Any]) -> Any:
    """`parse(given[name])`. An error names the parameter."""
    with loader.RawParams("parameters").at(name):
        return parse(given[name])


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with the lists, tuples and mappings parsed that `papermill -p` passes as text."""
    return {
        name: loader.parse(value, f"parameter {name}").data
        if isinstance(value, str) and value.lstrip().startswith(("{", "["))
        else parsers.untupled(value)
        for name, value in given.items()
    }


def _config(file: str | None, given: dict[str, Any], *, is_profile: bool) -> RunConfig:
    """Resolve the params `file`, if any, with the values of `given` overriding it."""
    base = None if file is None else resolving.load(file)
    if is_profile:
        given = _with_profile_section(given, (base and base.params["profile"]) or {})
    if base is None:
        return resolving.resolve(loader.RawParams("parameters", given), Path.cwd())
    kept = {
        name: value for name, value in base.params.items() if name in (*_KEYS["checks"], *_KEYS["timings"])
    }
    overruled = {*given, *(["leave_out"] if "backends" in given else [])}
    kept["on_cpu"] = {
        key: value for key, value in (base.params["on_cpu"] or {}).items() if key not in overruled
    }
    if "shapes" in given:
        del kept["check_shapes"], kept["gpu_shapes"], kept["calls"]
    spare = [target.name for target in base.targets]
    return resolving.resolve(loader.RawParams("parameters", kept | given), Path.cwd(), spare)


def _config_of_job(folder: Path, given: dict[str, Any], *, is_profile: bool) -> RunConfig:
    """Resolve a job's parameters. Its ops loaded in planning, so one that does not now has failed."""
    meta = load_run(folder).meta
    given = {"timeout": meta["params"].get("timeout")} | given
    raw = loader.RawParams("parameters", _with_profile_section(given, {}) if is_profile else given)
    unloaded = failed_ops.unloaded(folder, meta)
    try:
        config = resolving.resolve(raw, Path.cwd(), survives=(UsageError,), unloaded=unloaded)
    except resolving.NotLoaded as error:
        failed_ops.note_unloaded(folder, meta, error.unloaded)
        raise
    failed_ops.note_unloaded(folder, meta, config.unloaded)
    return config


def _warn_of_unused(config: RunConfig, given: Mapping[str, Any]) -> None:
    """Warn of `given` entries for ops that are not in `ops`. Raises if a parameter has no others."""
    for key in (key for key in plan.BY_OP_KEYS if key in given):
        warnings = [text for where, text in config.unused.items() if where[0] == key]
        if warnings and not config.params[key]:
            raise UsageError(warnings[0])
        for warning in warnings:
            _warn(warning)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def _with_profile_section(given: dict[str, Any], section: dict[str, Any]) -> dict[str, Any]:
    """The profile notebook's parameters as params: they override the file's section `profile` too."""
    own = {key: given[key] for key in ("backends", "dtypes", "shapes", *plan.PROFILE_KEYS) if key in given}
    others = {key: value for key, value in given.items() if key not in plan.PROFILE_KEYS}
    return others | {"profile": section | own | {"enabled": True}}


def open_run(namespace: Mapping[str, Any]) -> Run:
    """The run at `run_folder`, or else the latest here or one folder up, or else a small new one."""
    show_whole_tables()
    if folder := parameters(namespace, ("run_folder",))["run_folder"]:
        return load_run(folder)
    for results in (Path("results"), Path("../results")):
        if (results / "latest").exists():
            return load_run(results / "latest")
    from opbench.batch import driver

    print("There is no run in results/ yet, so this makes a small one in a temporary folder.")
    scratch = Path(tempfile.mkdtemp(prefix="opbench-"))
    (scratch / "small.yaml").write_text(_SMALL_RUN)
    with contextlib.redirect_stderr(sys.stdout):  # a cell would show its progress as an error
        return driver.start(scratch / "small.yaml", scratch).run


_SMALL_RUN = """
ops: rmsnorm
backends: [pytorch, torch_native, cpp, cuda_inline]
dtypes: float32
budget: 0.2
shapes: {rmsnorm: {rows: [1, 16, 256], cols: 2048}}
"""
