"""The caller's side of a profile: workers for each backend, restarted whenever one dies."""

import contextlib
import itertools
import tempfile
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opbench.errors import UsageError, os_error_means
from opbench.process import printing
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.profiling import rows
from opbench.profiling.ncu import ncu_command
from opbench.profiling.options import ProfileOptions
from opbench.profiling.plan import PlannedProfile
from opbench.profiling.rows import Row
from opbench.profiling.worker import profile_each
from opbench.statuses import Cause, Status
from opbench.targets.cases import name_of_device
from opbench.targets.deaths import PLAIN, Deaths, failure_of, is_costly
from opbench.targets.error_locations import named_cells
from opbench.targets.op_failures import IN_FACTORY, OpState
from opbench.targets.target import Target
from opbench.timing.rows import failure


def run_profiles(target: Target, planned: Sequence[PlannedProfile], options: ProfileOptions) -> Iterator[Row]:
    """Exactly one row for each planned item, in order. Any subset of a plan may be given."""
    return printing.shown(_profiled(target, planned, options), target.name, "profiled")


def _profiled(
    target: Target, planned: Sequence[PlannedProfile], options: ProfileOptions
) -> Generator[Row, None, None]:
    options = with_artifacts(options)
    deaths = Deaths(target, [item.case.shape for item in planned])
    for (_, device), group in itertools.groupby(planned, lambda item: (item.backend, item.case.place)):
        items = list(group)
        made = (_with_counts if device.startswith("cuda") else _rows)(target, items, options, deaths)
        for item, row in zip(items, made, strict=True):
            note = "; ".join(filter(None, (item.note, row.get("note"))))
            row |= item.key() | {"device_name": name_of_device(device), "note": note}
            if item.case.device != "cpu" and row["status"] != Status.SKIPPED:
                row["ncu"] = ncu_command(target, item.case, item.backend, item.direction, options.seed)
            yield {
                name: named_cells(value) if isinstance(value, str) else value
                for name, value in rows.complete(row).items()
            }


def with_artifacts(options: ProfileOptions) -> ProfileOptions:
    """`options`, with the absolute path of the folder for code. The default is not made until it is used."""
    if options.artifacts is None:
        return replace(options, artifacts=Path(tempfile.gettempdir(), f"opbench-code-{uuid.uuid4().hex[:8]}"))
    with os_error_means(f"cannot make the folder {options.artifacts}"):
        Path(options.artifacts).mkdir(parents=True, exist_ok=True)
    return replace(options, artifacts=Path(options.artifacts).absolute())


def _rows(
    target: Target, planned: Sequence[PlannedProfile], options: ProfileOptions, deaths: Deaths
) -> Iterator[Row]:
    queue, hung = deque(planned), ""
    while queue and not (hung or target.state.failure):
        if known := deaths.expected(queue[0].case, PLAIN):
            queue.popleft()
            yield known.skip()
            continue
        job = run_in_worker(
            profile_each,
            target,
            list(itertools.takewhile(lambda item: not deaths.expected(item.case, PLAIN), queue)),
            options,
            timeout=options.timeout,
            isolate=options.isolate,
            virtual=queue[0].case.virtual,
        )
        try:
            with contextlib.closing(job):
                for row in job:
                    case = queue.popleft().case
                    if row["status"] == Status.OK:
                        deaths.answered(case, PLAIN)
                    yield row
        except WorkerDied as death:
            if not queue or deaths.ends_op(queue[0].case, PLAIN, death):
                break
            deaths.remember(queue.popleft().case, PLAIN, death)
            if death.phase == IN_FACTORY and (is_costly(death) or death.cause == Cause.CRASH):
                yield failure(death.status, Cause.REFERENCE_CRASH, failure_of(death).reason)
            else:
                hung = death.summary if death.cause == Cause.TIMEOUT else ""
                yield failure(death.status, death.cause, death.reason)
    if target.state.failure:
        yield from target.state.remaining_rows([item.backend for item in queue])
        return
    for _ in queue:
        yield failure(Status.SKIPPED, Cause.AFTER_FAILURE, f"not run: an earlier case gave {hung}")


def _with_counts(
    target: Target, planned: Sequence[PlannedProfile], options: ProfileOptions, deaths: Deaths
) -> Iterator[Row]:
    """On a card: its trace, with the counts of the same call on the virtual GPU, if that can run it."""
    timed = list(_rows(target, planned, options, deaths))
    twins = [
        replace(item, case=replace(item.case, device="cuda", virtual=True))
        for item, row in zip(planned, timed, strict=True)
        if row["status"] != Status.SKIPPED
    ]
    counted: list[Row] = []
    twin = replace(target, state=OpState(has_answered=True))  # the card alone judges the op
    try:
        counted.extend(_rows(twin, twins, replace(options, isolate=True), Deaths(twin, [])))
    except UsageError as error:
        counted += [failure(Status.SKIPPED, Cause.UNSUPPORTED, str(error))] * (len(twins) - len(counted))
    for row in timed:
        yield row if row["status"] == Status.SKIPPED else joined(row, counted.pop(0))


def joined(timed: Row, counted: Row) -> Row:
    """One row from a card's and the virtual GPU's. A kernel that does not fit explains a card's error."""
    if "launches" not in counted:
        note = f"no counts: on the virtual GPU, {counted['reason']}"
        return timed | {"note": "; ".join(filter(None, (timed.get("note"), note)))}
    outcome = counted if counted["status"] != Status.OK else timed
    summary = "\n".join(filter(None, (counted["summary"], timed.get("summary"))))
    return (
        counted
        | timed
        | {name: outcome.get(name) for name in ("status", "cause", "reason")}
        | {"summary": summary}
    )
