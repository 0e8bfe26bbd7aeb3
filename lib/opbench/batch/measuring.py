"""Produce the rows that a job still owes, recording each as it arrives."""

import errno
import hashlib
import os
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opbench import timing, validation
from opbench.batch import failed_ops
from opbench.errors import LoadError
from opbench.params.plan import RunConfig, layout
from opbench.process import printing
from opbench.profiling.run import run_profiles
from opbench.statuses import Cause
from opbench.store import listings, load_run
from opbench.store.journal import Journal, Key, Row, key_of
from opbench.targets import availability
from opbench.targets.op_failures import OpFailure
from opbench.targets.resolving import LOAD_TIMEOUT
from opbench.targets.target import Target
from opbench.virtual.card import CARD

_SHUTDOWN_SECONDS = 0.5


def produce(
    config: RunConfig,
    table: str,
    done: dict[Key, Row],
    artifacts: Path | None = None,
    only: Sequence[Target] = (),
) -> Iterator[Row]:
    """The planned rows of `table` that are not among `done`, of all targets or `only` these."""
    key = layout(table)["key"]
    for target in only or config.targets:
        if table == "availability":
            yield from _availability(target, done, config.params.get("timeout", LOAD_TIMEOUT))
            continue
        wanted = [item for item in config.planned(table, target) if key_of(item.key(), key) not in done]
        if not wanted:
            continue
        if table == "profiles" and (options := config.profile_options(target)):
            yield from run_profiles(target, wanted, replace(options, artifacts=artifacts))
            continue
        if table == "checks":
            rows = validation.run_checks(target, wanted, config.check_options(target, artifacts=artifacts))
        else:
            rows = timing.run_timings(target, wanted, config.timing_options(target))
        yield from (row | {"device_id": device_id(row)} for row in rows)


def record_missing(config: RunConfig, table: str, run: Path, job: str) -> list[Row]:
    """All of the job's rows: those of earlier attempts, and the rest, made now."""
    journal, key = Journal(run, job), layout(table)["key"]
    rows = journal.recorded(key)
    artifacts = run / (listings.FOLDER if table == "profiles" else "artifacts")
    lost = 0
    with journal.recorder() as record, printing.copied_to(journal.printed):
        for row in _noting_failed_ops(config, table, dict(rows), artifacts, run):
            if row["cause"] == Cause.DISK_FULL:
                lost += 1  # no verdict on the backend: a resume must try this row again
                continue
            if row["cause"] == Cause.TERMINATED:
                # A scheduler signals every process at once. If this one is next, the backend is not to blame.
                time.sleep(_SHUTDOWN_SECONDS)
            if row.get("artifact"):
                row["artifact"] = os.path.relpath(row["artifact"], run)
            row = listings.relative(row, run) if table == "profiles" else row
            record(row)
            rows[key_of(row, key)] = row
    if lost:
        raise OSError(errno.ENOSPC, f"{lost} rows could not be made: {os.strerror(errno.ENOSPC)}")
    return [rows[found] for planned in journal.planned() if (found := key_of(planned, key)) in rows]


def _noting_failed_ops(
    config: RunConfig, table: str, done: dict[Key, Row], artifacts: Path, run: Path
) -> Iterator[Row]:
    """`produce`, and tell the run's other jobs of an op that fails as a whole."""
    for target in config.targets:
        target.state.has_answered = any(row.get("status") == "ok" for row in done.values())
        try:
            yield from produce(config, table, done, artifacts, [target])
        except LoadError as error:
            failed_ops.note_unloaded(
                run, load_run(run).meta, {str(target.source): OpFailure.of_loading(error)}
            )
            if table != "availability":
                raise
        if target.state.failure:
            failed_ops.note(run, target.name, target.state.failure)


def _availability(target: Target, done: dict[Key, Row], timeout: float) -> Iterator[Row]:
    if any((target.name, name) not in done for name in target.backends):
        rows = availability.rows_of(target, timeout)
        yield from (row for row in rows if (row["op"], row["backend"]) not in done)


def device_id(row: Row) -> str:
    """An identifier that tells two devices of one model apart, and names no host."""
    if row["device"] != "cpu" and row["device_name"] != CARD.name:
        return f"GPU-{torch.cuda.get_device_properties(row['device']).uuid}"
    return f"CPU-{hashlib.sha256(platform.node().encode()).hexdigest()[:8]}"
