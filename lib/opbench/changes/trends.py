"""What changed over a history, and between which runs: steps in time, and growth in numerical error."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opbench.changes import steps
from opbench.changes.unpaired import THRESHOLD, job_groups
from opbench.store import robust
from opbench.store.history import History
from opbench.store.ranking import REFERENCE
from opbench.store.robust import Matrix
from opbench.store.series import Series

EVERY_BACKEND = "(all)"
ERROR_GROWTH = 1.5

# `at`, `last_old` and `first_new` count runs of the history. `now` is the series' newest level.
_FOUND = ["before", "after", "now", "ratio", "at", "last_old", "first_new"]


@dataclass(frozen=True)
class Timeline:
    """Timing series, and the steps in them.

    Where an op's backends all moved with the reference, that is one step, in a series of its own whose
    backend is EVERY_BACKEND and whose values are relative to its median.
    """

    series: Series
    steps: pd.DataFrame  # the key, `column` of the series, and _FOUND; the largest slowdown first


def timeline_of(times: Series, threshold: float = THRESHOLD) -> Timeline:
    logs, smallest = np.log(times.values), math.log1p(threshold)
    is_reference = (times.keys["backend"] == REFERENCE).to_numpy()
    own, keys, levels, shared = logs.copy(), [times.keys], [logs], []
    for columns in job_groups(times.keys):
        own[:, columns], level, found = _without_the_machine(
            logs[:, columns], is_reference[columns], smallest
        )
        if found:
            whole = {"backend": EVERY_BACKEND, "dtype": "", "shape": "", "variant": "", "direction": ""}
            column = logs.shape[1] + len(levels) - 1
            shared += [steps.Step(**vars(step) | {"column": column}) for step in found]
            keys.append(times.keys.iloc[columns[:1]].assign(**whole))
            levels.append(level[:, None])
    series = Series(pd.concat(keys, ignore_index=True), np.exp(np.hstack(levels)))
    # A step has to show in what was measured too, not only in what was corrected.
    found = [step for step in steps.find(own, smallest) if _is_in_both(step, own, logs, smallest)]
    return Timeline(series, _table(series, [*found, *shared]))


def _without_the_machine(
    logs: Matrix, is_reference: np.ndarray, smallest: float
) -> tuple[Matrix, Matrix, list[steps.Step]]:
    """Remove the machine's drift. Returns those series, the reference's level, and the steps in common.

    The reference shares no code with the other backends, so it shows how fast the machine was in each run.
    A lasting step in it is the machine's only as far as the others took it too.
    """
    if is_reference.all() or not is_reference.any():
        return logs, logs[:, 0], []
    reference, others = _level(logs[:, is_reference]), _level(logs[:, ~is_reference])
    passing, lasting, shared = reference.copy(), np.zeros(len(logs)), []
    for step in steps.find(reference[:, None], smallest):
        size = _size(step, reference)
        together = float(robust.agreed(np.array(size), np.array(_size(step, others))))
        passing[step.at :] -= size
        if abs(together) >= smallest:
            lasting[step.at :] += together
            shared.append(step)
    plain = logs - lasting[:, None]
    corrected = plain - np.nan_to_num(passing - robust.median(passing))[:, None]
    # On a steady machine the correction adds more noise than it removes.
    helps = _roughness(corrected) < _roughness(plain)
    return np.where(helps, corrected, plain), reference, shared


def _level(logs: Matrix) -> Matrix:
    """The typical series in each run, relative to its usual value. Series may begin and end at any run."""
    level = np.zeros(len(logs))
    for _ in range(2):
        level = robust.median((logs - robust.median(logs - level[:, None])).T)
    return level


def _roughness(logs: Matrix) -> Matrix:
    return robust.mean(np.abs(np.diff(robust.packed(logs), axis=0)))


def _size(step: steps.Step, logs: Matrix) -> float:
    before, after = step.levels(logs)
    return after - before


def _is_in_both(step: steps.Step, own: Matrix, logs: Matrix, smallest: float) -> bool:
    corrected, measured = (_size(step, each[:, step.column]) for each in (own, logs))
    return corrected * measured > 0 and abs(measured) >= smallest


def _table(series: Series, found: list[steps.Step]) -> pd.DataFrame:
    levels = [step.levels(series.values[:, step.column]) for step in found]
    newest = {step.column: after for step, (_, after) in zip(found, levels, strict=True)}
    rows = [
        (step.column, old, new, newest[step.column], new / old, step.at, step.last_old, step.first_new)
        for step, (old, new) in zip(found, levels, strict=True)
    ]
    return _keyed(series, rows)


def _keyed(series: Series, rows: list[tuple]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["column", *_FOUND])
    keys = series.keys.iloc[table["column"].tolist()].reset_index(drop=True)
    return keys.join(table).sort_values("ratio", ascending=False, kind="stable", ignore_index=True)


def error_drift(history: History) -> pd.DataFrame:
    """Passing checks whose error has grown by half or more and stayed so. Nearest to their limit first.

    A row gives the series' largest step. With none, `gradual` is true and the range is the whole series.
    """
    series = history.errors
    rises = _table(series, steps.find(np.log(series.values), math.log(ERROR_GROWTH)))
    rises = rises[(rises["ratio"] > 1) & (rises["now"] >= rises["before"] * ERROR_GROWTH)]
    parts = [rises.assign(gradual=False), climbs(series, ERROR_GROWTH).assign(gradual=True)]
    grown = pd.concat([part for part in parts if len(part)] or parts[:1]).drop_duplicates("column")
    return grown.sort_values("now", ascending=False, kind="stable", ignore_index=True)


def climbs(series: Series, factor: float) -> pd.DataFrame:
    """Series whose last runs are above their first by `factor`, however they got there."""
    early, late = np.exp(steps.ends_apart(np.log(series.values), math.log(factor)))
    rows = []
    for column in np.flatnonzero(late > early):
        first, last = np.flatnonzero(np.isfinite(series.values[:, column]))[[0, -1]]
        before, now = early[column], late[column]
        rows.append((column, before, now, now, now / before, last, first, last))
    return _keyed(series, rows)
