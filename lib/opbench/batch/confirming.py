"""Times a run's rivals against the default again, in fresh workers, until each has won or lost."""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from opbench.batch import local, provenance, resuming
from opbench.batch.rivals import Rival, Trial, time_ratio
from opbench.errors import UsageError
from opbench.machine import host
from opbench.params.plan import RunConfig
from opbench.plots.baselines import FEWER_THREADS
from opbench.statuses import FAILURES, Status
from opbench.store import Run
from opbench.store.journal import Key, Row, key_of
from opbench.targets.cases import name_of_device
from opbench.targets.target import Target
from opbench.text import listed, plural
from opbench.timing import PlannedTiming, rows
from opbench.timing.driver import time_groups
from opbench.timing.groups import Entry, Group
from opbench.timing.sides import HEAD

_CASE = ("op", "dtype", "device_name", "shape", "variant", "direction", "clock")
_BUDGET_SHARE = 0.25  # of the run's budget: more workers are worth more than longer ones

_Cases = dict[Key, list[tuple[Rival, Trial]]]


def confirm(run: Run, rivals: Sequence[Rival], threshold: float) -> list[str]:
    """Add fresh ratios to the rivals' trials. Returns notes on what could not be confirmed, or failed."""
    if not _undecided(rivals, threshold):
        return []
    try:
        _require_same_machine(run)
        with resuming.in_its_directory(run):
            if changed := provenance.changed_code(run):
                raise UsageError(f"code has changed: {listed(changed, 3)}")
            config = resuming.stored_config(run)
            with local.timing_alone(run.meta | {"hardware": host.hardware()}, _say):
                _measure(config, rivals, threshold)
    except UsageError as error:
        for rival in rivals:
            for trial in rival.trials:
                trial.fresh.clear()
        return [f"The winners of {run.path.name} are not confirmed, and rest on its timings alone: {error}"]
    notes = list(dict.fromkeys(rival.failure for rival in rivals if rival.failure))
    if count := sum(any(trial.is_abandoned for trial in rival.trials) for rival in rivals):
        notes.append(
            f"The run's timings alone decided {plural(count, 'comparison')}: "
            "the CPU was busy, or a backend could not be timed here."
        )
    return notes


def _require_same_machine(run: Run) -> None:
    if "cwd" not in run.meta or "code" not in run.meta:
        raise UsageError("it was not made by `opbench run`")
    before, now = run.meta["hardware"], host.hardware()
    if any(before[name] != now[name] for name in ("cpu", "cores")) or {*before["gpus"]} != {*now["gpus"]}:
        raise UsageError("it was made on other hardware")


def _undecided(rivals: Sequence[Rival], threshold: float) -> _Cases:
    cases: _Cases = defaultdict(list)
    for rival in rivals:
        for trial in rival.undecided(threshold):
            cases[key_of(trial.row, _CASE)].append((rival, trial))
    return cases


def _measure(config: RunConfig, rivals: Sequence[Rival], threshold: float) -> None:
    planned = {
        key_of(item.key() | {"device_name": name_of_device(item.case.place)}, _CASE): item
        for target in config.targets
        for item in config.planned("timings", target)
    }
    if _undecided(rivals, threshold).keys() - planned.keys():
        raise UsageError("its params give other cases here")
    for number in itertools.count(1):
        if not (cases := _undecided(rivals, threshold)):
            return
        _say(f"Measuring again in fresh workers, round {number}, cases: {len(cases)}")
        for target in config.targets:
            own = [key for key in cases if planned[key].case.op == target.name]
            _time_in_one_worker(config, target, [(planned[key], cases[key]) for key in own])


def _time_in_one_worker(
    config: RunConfig, target: Target, cases: list[tuple[PlannedTiming, list[tuple[Rival, Trial]]]]
) -> None:
    options = config.timing_options(target)
    options = replace(options, budget=_BUDGET_SHARE * options.budget)
    groups = []
    for item, pairs in cases:
        entries = dict.fromkeys(_entry(row) for _, trial in pairs for row in (trial.default, trial.row))
        groups.append(Group({HEAD: item.case}, item.direction, list(entries)))
    timed = time_groups({HEAD: target}, groups, options, together=True, shuffled=True)
    with contextlib.closing(timed):
        for (_, pairs), (_, measured) in zip(cases, timed, strict=True):
            for rival, trial in pairs:
                _record(rival, trial, measured[_entry(trial.row)], measured[_entry(trial.default)])


def _entry(row: Row) -> Entry:
    return Entry(HEAD, row["backend"], row["clock"])


def _record(rival: Rival, trial: Trial, row: Row, default: Row) -> None:
    if row["status"] in FAILURES and default["status"] == Status.OK:
        name = f"{trial.row['op']}/{trial.row['backend']}"
        rival.failure = f"{name} is left out, since it failed when timed again: {row['reason']}"
    elif _are_comparable(row, default):
        trial.fresh.append(time_ratio(row, default))
    else:
        trial.lost += 1


def _are_comparable(*both: Row) -> bool:
    is_timed = all(row["status"] == Status.OK and FEWER_THREADS not in row["flags"] for row in both)
    return is_timed and not rows.spoil_their_ratio(*both)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
