"""Find a run to resume, and check that its code, params and machine have not changed."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opbench.batch import failed_ops, provenance
from opbench.errors import UsageError
from opbench.params import resolving
from opbench.params.loader import RawParams
from opbench.params.plan import Plan, RunConfig
from opbench.store import Run, writing
from opbench.store.journal import Journal
from opbench.text import listed

_SCHEDULING_KEYS = ("slurm", "workers")  # no row depends on these: a lost job may be given more time


def find_run(path: Path) -> Path:
    """`path`, or its newest run but for those of `pr`. A run that was killed never became `latest`."""
    runs = [] if (path / "run.json").exists() else writing.runs_in(path)
    return next((run for run in reversed(runs) if not (run / "comparison.json").exists()), path)


def unchanged_config(run: Run, given: str | None, strict: bool = False) -> RunConfig:
    """Load the params from `given`, else the run's params file, else run.json. Refuses if they changed."""
    meta = run.meta
    if "code" not in meta:
        raise UsageError(f"cannot resume {run.path}: it was not made by `opbench run`")
    file = given and resolving.locate(given).resolve()
    with in_its_directory(run):
        if changed := provenance.changed_code(run):
            raise _refusal(run, f"code has changed: {listed(changed, 8)}")
        with contextlib.suppress(UsageError):
            file = file or resolving.locate(meta["params_file"])
        unloaded = failed_ops.unloaded(run.path, meta)
        config = resolving.load(file, unloaded=unloaded) if file else stored_config(run)
        # Neither side then holds the entries of an op that stopped loading in a job.
        recorded = json.loads(json.dumps(stored_config(run).params)) if unloaded else meta["params"]
    if strict or meta.get("strict_flag"):  # a resume need not repeat the flag
        config = config.strictly()
    before, now = (
        {key: value for key, value in values.items() if key not in _SCHEDULING_KEYS}
        for values in (recorded, config.params)
    )
    _require_same(run, "params have", before, now)
    return config


def in_its_directory(run: Run) -> contextlib.AbstractContextManager[None]:
    """Go where the run was started, since module:attribute targets are found from there."""
    return contextlib.chdir(run.meta["cwd"] if Path(run.meta["cwd"]).is_dir() else Path.cwd())


def stored_config(run: Run) -> RunConfig:
    stored = run.meta["params"]
    slurm = {
        key: f"{value}s" if key in ("time", "max_wait") else value for key, value in stored["slurm"].items()
    }
    raw = RawParams(str(run.path / "run.json"), stored | {"slurm": slurm})
    return resolving.resolve(raw, run.path, unloaded=failed_ops.unloaded(run.path, run.meta))


def require_same_machine(run: Run, plan: Plan) -> None:
    before, now = ({"device": meta["device"]} | meta["hardware"] for meta in (run.meta, plan.meta))
    _require_same(run, "hardware has", before, now)
    _require_same(run, "package versions have", run.meta["versions"], plan.meta["versions"])
    failed = failed_ops.failures(run.path, run.meta)
    for job in run.meta["jobs"]:
        sides = Journal(run.path, job["name"]).planned(), plan.keys.get(job["name"], [])
        then, today = ([key for key in keys if key["op"] not in failed] for keys in sides)
        if job["op"] not in failed and then != today:
            raise _refusal(run, f"the rows planned for {job['name']} have changed")


def _require_same(run: Run, what: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    now = json.loads(json.dumps(now))
    if changed := provenance.changed(before, now):
        details = "; ".join(f"{name} was {before.get(name)}, is {now.get(name)}" for name in changed)
        raise _refusal(run, f"{what} changed: {details:.600}")


def _refusal(run: Run, cause: str) -> UsageError:
    refusal = f"cannot resume {run.path}: {cause}. Undo that, or start a new run."
    return UsageError(f"{refusal} {about_failed_ops(run)}".strip())


def about_failed_ops(run: Run) -> str:
    """A sentence for a user who has mended an op, or nothing if no op failed as a whole."""
    ops = list(failed_ops.failures(run.path, run.meta))
    return f"Only a new run tries the ops that failed as a whole again: {listed(ops, 8)}." if ops else ""
