"""What the notebooks call: check their parameters, do the work, show it.

In a run, rows go to the run folder as they are made. On its own, a notebook keeps them in memory.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Image, display

from opbench.batch import measuring
from opbench.errors import UsageError, find_name
from opbench.params import loader, plan, resolving
from opbench.params.plan import Suite
from opbench.params.user_notebooks import assigned_names
from opbench.progress import with_progress
from opbench.report import figures
from opbench.store import Run, load_run, tables

_PLACE = ("params", "run_folder", "job")
_KEYS = {
    "availability": ("ops",),
    "checks": ("ops", *plan.SHARED_KEYS, *plan.CHECK_KEYS),
    "timings": ("ops", *plan.SHARED_KEYS, *plan.TIMING_KEYS),
}


class Study:
    """One notebook's work on `table`, from the parameters in its `namespace`."""

    def __init__(self, table: str, namespace: Mapping[str, Any]) -> None:
        given = parameters(namespace, (*_KEYS[table], *_PLACE))
        file, folder, self.job = (given.pop(name) for name in _PLACE)
        if bool(folder) != bool(self.job):
            raise UsageError("run_folder and job are set together, by `opbench run`; leave both out")
        self.folder = Path(folder) if folder else None
        self.table = table
        self.suite = _suite(file, {name: value for name, value in given.items() if value is not None})
        show_whole_tables()

    def plan(self) -> pd.DataFrame:
        """The rows to come, counted by backend and dtype."""
        keys = pd.DataFrame(key for t in self.suite.targets for key in self.suite.keys(self.table, t))
        return keys.groupby(["op", "backend", "dtype"], sort=False).size().unstack(fill_value=0, sort=False)

    def run(self) -> pd.DataFrame:
        if self.folder is None:
            return self._measure(self.suite, self.table)
        rows = measuring.record_missing(self.suite, self.table, self.folder, self.job)
        return _frame(rows, self.table)

    def checks_behind(self, timings: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """The run's checks and missing rows. Outside a run, quick checks of the backends that were timed."""
        if self.folder is not None:
            run = load_run(self.folder)
            return run.checks[run.checks["op"].isin(timings["op"])], run.missing
        timed = timings[timings["status"] == "ok"]
        chosen = {
            "backends": list(set(timed["backend"])),
            "probes": "quick",
            "shapes": {},
            "check_shapes": {},
            "calls": {},
        }
        targets = [target for target in self.suite.targets if target.name in set(timed["op"])]
        return self._measure(
            Suite(self.suite.params_here() | chosen | {"on_cpu": None}, targets), "checks"
        ), None

    def with_whole_paths(self, checks: pd.DataFrame) -> pd.DataFrame:
        """A run's rows name saved tensors relative to its folder, so that the folder can be moved."""
        return checks.assign(
            artifact=[name and str((self.folder or Path()) / name) for name in checks["artifact"]]
        )

    def plot(self, draw: figures.Draw, rows: pd.DataFrame) -> None:
        """Show `draw` for each op in `rows`."""
        for _, own in rows.groupby("op", sort=False):
            display(
                draw(own)
                if self.folder is None
                else Image(figures.saved(self.folder, draw, own).read_bytes())
            )

    def _measure(self, suite: Suite, table: str) -> pd.DataFrame:
        total = sum(len(suite.keys(table, target)) for target in suite.targets)
        return _frame(list(with_progress(measuring.produce(suite, table, {}), total, table)), table)


def show_whole_tables() -> None:
    pd.set_option("display.max_colwidth", 200, "display.max_rows", 120, "display.html.use_mathjax", False)


def _frame(rows: list[dict[str, Any]], table: str) -> pd.DataFrame:
    return tables.as_frame(rows, plan.tables()[table]["columns"])


def parameters(namespace: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    """The values of `known`. Papermill only warns of a misspelt name, and runs the default; this raises."""
    values = {name: namespace.get(name) for name in known}
    injected = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    for spelled in assigned_names(injected[-1]) if injected else []:
        values[find_name("parameter", spelled, known)] = namespace[spelled]
    return values


def _suite(file: str | None, given: dict[str, Any]) -> Suite:
    """The params `file`, if any, with `given` laid over it."""
    for name, value in given.items():
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # from `papermill -p`
            given[name] = loader.parse(value, f"parameter {name}").data
    if file is None:
        return resolving.resolve(loader.Document("parameters", given), Path.cwd())
    base = resolving.load(file)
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
    return resolving.resolve(loader.Document("parameters", kept | given), Path.cwd(), spare)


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
    return driver.start(scratch / "small.yaml", scratch).run


_SMALL_RUN = """
ops: rmsnorm
backends: [pytorch, torch_native, cpp, cuda_inline]
dtypes: float32
budget: 0.2
shapes: {rmsnorm: {rows: [1, 16, 256], cols: 2048}}
"""
