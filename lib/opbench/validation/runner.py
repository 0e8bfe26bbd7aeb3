"""The caller's side of a check: a worker for each backend, restarted whenever it dies."""

import contextlib
import functools
import itertools
import tempfile
import uuid
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

# Every backward imports this. Imported here, forked workers have it already.
import torch.fx.experimental.symbolic_shapes  # noqa: F401

from opbench.dispatch import REFERENCE
from opbench.errors import UsageError
from opbench.process import printing
from opbench.process.workers import WorkerDied, run_in_worker
from opbench.statuses import FAILURES, Cause, Level, Status
from opbench.targets.cases import label, name_of_device, parse_shape
from opbench.targets.deaths import COSTLY, PLAIN, Deaths, failure_of, is_costly
from opbench.targets.error_locations import with_cell_names
from opbench.targets.op_failures import IN_FACTORY, IN_REFERENCE
from opbench.targets.target import Target
from opbench.validation import evidence
from opbench.validation.budget import IN_FOOTPRINT
from opbench.validation.levels import level_for, remedy_for
from opbench.validation.plan import CHECK_COLUMNS, CheckOptions, PlannedCheck, Skip
from opbench.validation.probe_runner import Row
from opbench.validation.shrinking import Shrinker
from opbench.validation.trial import IN_COMPARISON
from opbench.validation.worker import MAY_RETRY, is_always_emulated, run_alone, run_probes

# Deaths in a row after which the rest of a probe family is skipped. A hang costs a whole timeout.
MOST_DEATHS = {"timeout": 2, "crashed": 8}
_OUTSIDE_THE_BACKEND = (IN_FACTORY, IN_REFERENCE, IN_COMPARISON, IN_FOOTPRINT)
_NOT_ALONE = "It does not show on this probe alone: an earlier call may have set it up."


def run_checks(target: Target, planned: Sequence[PlannedCheck], options: CheckOptions) -> Iterator[Row]:
    """One row for each planned check, as soon as it is known."""
    return printing.shown(_checked(target, planned, options), target.name, "checked")


def _checked(
    target: Target, planned: Sequence[PlannedCheck], options: CheckOptions
) -> Generator[Row, None, None]:
    if options.artifacts is None:
        options = replace(
            options, artifacts=Path(tempfile.gettempdir(), f"opbench-failures-{uuid.uuid4().hex[:8]}")
        )
    blank = {column: "" if kind is str else None for column, kind in CHECK_COLUMNS.items()}
    is_asked = options.backends is not None and target.select_backends(options.backends) == [REFERENCE]
    unasked = None if is_asked else REFERENCE
    device_name = functools.cache(name_of_device)
    with contextlib.closing(_outcomes(target, planned, options)) as outcomes:
        for check, row in outcomes:
            emulated = is_always_emulated(target.backends[check.backend].devices, check.case)
            own = {"mode": "emulated" if emulated else "native", "seed": options.seed}
            own |= {"device_name": device_name(check.case.place), "note": check.note}
            own["against_itself"] = check.backend in (target.own_reference, unasked)
            yield with_cell_names(blank | check.key() | own | {"shape_given": check.shape_given} | row)


def _outcomes(
    target: Target, planned: Sequence[PlannedCheck], options: CheckOptions
) -> Generator[tuple[PlannedCheck, Row], None, None]:
    """Run each backend's checks, until the op itself fails."""
    deaths = Deaths(target, [check.case.shape for check in planned if check.shape_given])
    if options.isolate and (start := next((c for c in planned if not (c.left_out or c.beside_card)), None)):
        deaths.try_first_case(start.case, _kind(start), options.timeout)
    left = {tuple(check.key().values()): check for check in planned}
    for _, group in itertools.groupby(planned, lambda check: (check.backend, check.case.place)):
        with contextlib.closing(_BackendRun(target, list(group), options, deaths).rows()) as rows:
            for check, row in rows:
                left.pop(tuple(check.key().values()), None)
                yield check, row
    if target.state.failure:
        rest = target.state.remaining_rows([check.backend for check in left.values()])
        for check, row in zip(left.values(), rest, strict=True):
            if row["status"] in FAILURES:
                row["reproduce"] = evidence.reproduce(target, check, check.case.shape, options)
            yield check, row


def _kind(check: PlannedCheck) -> str:
    return PLAIN if check.probe == "base" or check.probe.startswith("shape.") else check.probe


class _BackendRun:
    """Runs one backend's checks on one device, in as many workers as that takes."""

    def __init__(
        self, target: Target, checks: Sequence[PlannedCheck], options: CheckOptions, deaths: Deaths
    ) -> None:
        self.target, self.options, self.deaths = target, options, deaths
        self.virtual = checks[0].case.virtual
        self.left_out = [(check, check.left_out.row()) for check in checks if check.left_out]
        self.queue = deque(check for check in checks if not check.left_out)
        self.deaths_in_a_row = 0
        self.fails_alone: dict[tuple[str, str], bool] = {}  # by symptom and family of probes
        self.shrink = Shrinker(target.fixed, options.timeout)

    def rows(self) -> Generator[tuple[PlannedCheck, Row], None, None]:
        """If the budgets drop every case of a probe, the smallest gets another try, with larger ones."""
        dropped: dict[str, list[tuple[PlannedCheck, Row]]] = defaultdict(list)
        ran = set()
        for check, row in self._run_queue():
            if row.pop(MAY_RETRY, False) and check.probe not in ran:
                dropped[check.probe].append((check, row))
                continue
            if row["status"] != "skipped" or row.get("level"):
                ran.add(check.probe)
                yield from dropped.pop(check.probe, ())
            yield check, row
        for rows in dropped.values():
            smallest, _ = min(rows, key=lambda pair: _largest_size(pair[0]))
            self.queue.append(replace(smallest, is_retry=True))
            yield from (pair for pair in rows if pair[0] is not smallest)
        for check, row in self._run_queue():
            row.pop(MAY_RETRY, None)
            yield check, row
        yield from self.left_out

    def _run_queue(self) -> Iterator[tuple[PlannedCheck, Row]]:
        while self.queue and not self.target.state.failure:
            waiting, self.queue = self.queue, deque()
            for check in waiting:
                if failure := self.deaths.expected(check.case, _kind(check)):
                    cause = Cause.OVER_BUDGET if failure.status == Status.TIMEOUT else Cause.OUT_OF_MEMORY
                    yield check, failure.skip() | {"cause": cause.value}
                else:
                    self.queue.append(check)
            if self.queue:
                yield from self._beside_card() if self.queue[0].beside_card else self._one_worker()

    def _beside_card(self) -> Iterator[tuple[PlannedCheck, Row]]:
        """Code for a card need not run on the virtual GPU, so any finding but a kernel's fault is a skip."""
        try:
            for check, row in self._one_worker():
                if row.get("level") and row["cause"] != Cause.KERNEL_FAULT:
                    row = Skip(Cause.UNSUPPORTED, f"on the virtual GPU, {row['reason']}").row()
                yield check, row
        except UsageError as error:
            while self.queue:
                yield self.queue.popleft(), Skip(Cause.UNSUPPORTED, f"on the virtual GPU, {error}").row()

    def _one_worker(self) -> Iterator[tuple[PlannedCheck, Row]]:
        options, unshrunk = self.options, None
        job = run_in_worker(
            run_probes,
            self.target,
            list(self.queue),
            options,
            timeout=options.timeout,
            isolate=options.isolate,
            virtual=self.virtual,
        )
        try:
            with contextlib.closing(job):
                for row, final in job:
                    unshrunk = None if final else row
                    if final:
                        self.deaths_in_a_row = 0
                        check = self.queue.popleft()
                        if row["status"] != Status.SKIPPED:
                            self.deaths.answered(check.case, _kind(check))
                        if row["status"] == Status.OK:
                            self.deaths.passed(check.case, check.probe)
                        yield check, self._confirmed(check, row)
        except WorkerDied as death:
            if not self.queue:
                return
            if death.phase == IN_FOOTPRINT and death.cause in COSTLY and self.target.state.can_trace:
                self.target.state.can_trace = False  # it was no planned case, so the check gets another try
                return
            check = self.queue.popleft()
            if not (unshrunk or check.beside_card) and self.deaths.ends_op(check.case, _kind(check), death):
                return
            row = unshrunk or self._row_for_death(check, death)
            yield check, row
            if row.get("kind") in MOST_DEATHS:
                yield from self._skip_after(check, death)

    def _confirmed(self, check: PlannedCheck, row: Row) -> Row:
        """`row`, with the command for the whole check if its own does not fail in a fresh process."""
        if not (row.get("shrunk_shape") and row["cause"] == Cause.WRONG_RESULT and self.options.isolate):
            return row
        cause = row["symptom"], check.probe.partition(".")[0]
        if check.probe == "base" and row["shrunk_shape"] == label(check.case.shape):
            self.fails_alone[cause] = True
        elif cause not in self.fails_alone:
            shrunk = replace(check, case=replace(check.case, shape=parse_shape(row["shrunk_shape"])))
            self.fails_alone[cause] = self._alone(shrunk) is not False
        if self.fails_alone[cause]:
            return row
        command = evidence.reproduce_all(self.target, check, self.options)
        return row | {"reason": f"{row['reason']}\n{_NOT_ALONE}", "shrunk_shape": "", "reproduce": command}

    def _row_for_death(self, check: PlannedCheck, death: WorkerDied) -> Row:
        if death.phase in _OUTSIDE_THE_BACKEND and self._is_the_references(check, death):
            if death.cause != Cause.CRASH:
                cause = Cause.OVER_BUDGET if death.cause == Cause.TIMEOUT else death.cause
                self.deaths.remember(check.case, _kind(check), death)
                why = (
                    failure_of(death).reason if is_costly(death) else f"the reference failed: {death.reason}"
                )
                return Skip(cause, why).row()
            if "killed by" not in death.summary and 'File "' in death.reason:  # an exception of opbench's
                return Skip(Cause.UNSUPPORTED, f"the probe cannot run on this op: {death.reason}").row()
            row = failure_of(death).row() | {"symptom": "the reference crashes"}
        else:
            row = {"cause": death.cause.value, "reason": death.reason, "symptom": death.summary}
            row |= self._investigate_death(check, death)
        level = level_for(check, Cause(row["cause"]))
        fails = level == Level.FAILURE or self.options.strict
        row |= {"status": death.status.value if fails else "skipped", "level": level.value}
        row["remedy"] = remedy_for(level, check.probe)
        command = evidence.reproduce(self.target, check, check.case.shape, self.options)
        return {"kind": death.status.value, "reproduce": command} | row

    def _is_the_references(self, check: PlannedCheck, death: WorkerDied) -> bool:
        """Try the reference alone: a backend may have corrupted its memory, or kept a lock that it needs."""
        alone = replace(check, backend=REFERENCE)
        if death.status != Status.TIMEOUT:
            return self._dies(alone)
        # A second timeout is worth risking only where the reference has answered before.
        return not self.deaths.has_passed(check.case, check.probe) or isinstance(
            self._alone(alone), WorkerDied
        )

    def _investigate_death(self, check: PlannedCheck, death: WorkerDied) -> Row:
        """Shrink a crash, and save its arguments."""
        # Each try at a hang would cost a timeout, and each at a lack of memory would fill the machine.
        if death.cause in (Cause.TIMEOUT, Cause.OUT_OF_MEMORY):
            return {}
        shape = dict(check.case.shape)
        if not self.target.backends[check.backend].compiles_per_shape:
            group = check.probe.partition(".")[0], death.summary
            shape = self.shrink(shape, lambda smaller: self._dies(check, smaller), group)
        path = evidence.artifact_path(Path(self.options.artifacts or ""), check, self.options.seed)
        if not self._dies(check, shape, path):
            command = evidence.reproduce_all(self.target, check, self.options)
            return {"reason": f"{death.reason}\n{_NOT_ALONE}", "reproduce": command}
        return {
            "shrunk_shape": label(shape),
            "artifact": str(path) if path.exists() else "",
            "reproduce": evidence.reproduce(self.target, check, shape, self.options),
        }

    def _dies(
        self, check: PlannedCheck, shape: Mapping[str, int] | None = None, path: Path | None = None
    ) -> bool:
        if shape is not None:
            check = replace(check, case=replace(check.case, shape=shape))
        death = self._alone(check, path)
        return isinstance(death, WorkerDied) and death.status == "crashed"

    def _alone(self, check: PlannedCheck, path: Path | None = None) -> bool | WorkerDied:
        """Whether this check finds a fault in a fresh process, or else how that process died."""
        options = self.options
        job = run_in_worker(
            run_alone, self.target, check, options, path, timeout=options.timeout, virtual=self.virtual
        )
        try:
            return any(list(job))
        except WorkerDied as death:
            return death

    def _skip_after(self, check: PlannedCheck, death: WorkerDied) -> Iterator[tuple[PlannedCheck, Row]]:
        self.deaths_in_a_row += 1
        everywhere = check.probe == "base"
        if not everywhere and self.deaths_in_a_row < MOST_DEATHS[death.status]:
            return

        def group(other: PlannedCheck) -> tuple[str, ...]:
            return (
                other.case.dtype,
                label(other.case.variant),
                "" if everywhere else other.probe.partition(".")[0],
            )

        cause = death.cause if death.cause in (Cause.DISK_FULL, Cause.TERMINATED) else Cause.AFTER_FAILURE
        skip = Skip(cause, f"not run, after {check.probe} ended with: {death.summary}")
        while self.queue and group(self.queue[0]) == group(check):
            yield self.queue.popleft(), skip.row()


def _largest_size(check: PlannedCheck) -> tuple[int, int]:
    """The largest size in its shape. Of equal ones, that of a later dimension, a width, counts as less."""
    sizes = list(check.case.shape.values()) or [0]
    return max(sizes), -sizes.index(max(sizes))
