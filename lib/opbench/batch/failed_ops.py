"""The ops of a run that have failed as a whole. Their jobs record their rows, and run nothing more."""

import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opbench.params.plan import layout
from opbench.params.unloaded import earlier_failure
from opbench.profiling import rows as profile_rows
from opbench.statuses import FAILURES, Cause
from opbench.store.files import slug, write_json
from opbench.store.journal import Journal, Row, key_of
from opbench.targets.op_failures import OpFailure, OpState
from opbench.timing import rows as timing_rows

Meta = dict[str, Any]

_COMPLETE: dict[str, Callable[[Row], Row]] = {
    "checks": dict,
    "timings": timing_rows.complete,
    "profiles": profile_rows.complete,
}


def note(run: Path, op: str, failure: OpFailure) -> None:
    """Tell the op's other jobs, which may be on other nodes. The first failure stands."""
    if not _file(run, op).exists():
        write_json(_file(run, op), vars(failure))


def note_unloaded(run: Path, meta: Meta, sources: Mapping[str, OpFailure]) -> None:
    """`note` every op in the files of these sources."""
    for job in meta["jobs"]:
        if job["op"] and (failure := earlier_failure(_source(job), sources)):
            note(run, job["op"], failure)


def failures(run: Path, meta: Meta) -> dict[str, OpFailure]:
    """By op, what the planning and the jobs have found."""
    files = {job["op"]: _file(run, job["op"]) for job in meta["jobs"] if job.get("op")}
    found = {op: json.loads(file.read_bytes()) for op, file in files.items() if file.exists()}
    return {op: OpFailure(**values) for op, values in (found | meta.get("failed_ops", {})).items()}


def unloaded(run: Path, meta: Meta) -> dict[str, OpFailure]:
    """By source, the failures to load."""
    failed = {op: each for op, each in failures(run, meta).items() if each.cause == Cause.LOAD_FAILURE}
    return {_source(job): failed[job["op"]] for job in meta["jobs"] if job["op"] in failed}


def record_rows(run: Path, meta: Meta, job: dict[str, Any]) -> bool:
    """Record the rows that the job lacks of failed ops. Returns whether all its ops have failed."""
    failed = failures(run, meta)
    if job["table"] == "availability":  # a backend is available whatever the factory and the reference do
        failed = {op: each for op, each in failed.items() if each.cause == Cause.LOAD_FAILURE}
    if not (job["table"] and failed):
        return False
    journal, key = Journal(run, job["name"]), layout(job["table"])["key"]
    recorded, lacking = journal.recorded(key), dict[str, list[Row]]()
    for planned in journal.planned():
        if planned["op"] in failed and key_of(planned, key) not in recorded:
            lacking.setdefault(planned["op"], []).append(planned)
    for op, keys in lacking.items():
        with journal.recorder() as record:
            for row in _rows(run, meta, job, keys, failed[op]):
                record(row)
    return all(planned["op"] in failed for planned in journal.planned())


def _rows(run: Path, meta: Meta, job: dict[str, Any], keys: list[Row], failure: OpFailure) -> list[Row]:
    if job["table"] == "availability":
        return [key | {"available": False, "reason": failure.reason, "cause": failure.cause} for key in keys]
    state = OpState(failure=failure, is_reported=_is_reported(run, meta, job["op"], failure))
    command = shlex.join(["opbench", "check", _source(job), "--timeout", f"{meta['params']['timeout']:g}"])
    rows = state.remaining_rows([key["backend"] for key in keys])
    return [
        _COMPLETE[job["table"]](key | row | {"reproduce": command if row["status"] in FAILURES else ""})
        for key, row in zip(keys, rows, strict=True)
    ]


def _is_reported(run: Path, meta: Meta, op: str, failure: OpFailure) -> bool:
    return any(
        (row["status"], row["cause"]) == (failure.status, failure.cause)
        for job in meta["jobs"]
        if job["op"] == op
        for row in Journal(run, job["name"]).recorded(layout(job["table"])["key"]).values()
    )


def _source(job: dict[str, Any]) -> str:
    return str(job["parameters"]["ops"][0])


def _file(run: Path, op: str) -> Path:
    return run / "jobs" / f"failed-{slug(op)}.json"
