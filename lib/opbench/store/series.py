"""The rows of many runs as matrices: a row for each run, and a column for each key.

A year of nightly runs is millions of rows. So only a few columns are read, as Arrow, and keys are matched
once for all the runs that planned the same rows.
"""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opbench.errors import UsageError
from opbench.plots.baselines import FEWER_THREADS
from opbench.store import ranking
from opbench.store.robust import Matrix
from opbench.store.runs import Run

_CASE = ["op", "backend", "dtype", "device", "shape", "variant"]
KEYS = {"checks": [*_CASE, "probe"], "timings": [*_CASE, "direction", "clock"]}
# A value continues a series only if these are the same.
SETTINGS = {"checks": ["mode"], "timings": ["device_name", "threads", "cache"]}
SMALLEST_MARGIN = 0.01  # an exact result has no logarithm, and errors this far from their limit are alike

_VALUES = {"checks": "margin", "timings": "median_us"}
_LAYOUTS_KEPT = 4


@dataclass(frozen=True)
class Series:
    keys: pd.DataFrame  # a row for each column of `values`
    values: Matrix  # NaN where a run has no sound value

    @property
    def lengths(self) -> np.ndarray:
        return np.isfinite(self.values).sum(axis=0)

    @property
    def is_current(self) -> np.ndarray:
        """Which series the newest run measured."""
        return np.asarray(np.isfinite(self.values[-1:]).any(axis=0))

    def where(self, wanted: "pd.Series | np.ndarray") -> "Series":
        mask = np.asarray(wanted, dtype=bool)
        return Series(self.keys[mask].reset_index(drop=True), self.values[:, mask])

    def values_for(self, rows: pd.DataFrame) -> Matrix:
        """A column for each of `rows`, empty for keys that are not here."""
        places = {key: place for place, key in enumerate(tuples(self.keys))}
        padded = np.column_stack([self.values, np.full(len(self.values), np.nan)])
        return padded[:, [places.get(key, -1) for key in tuples(rows[list(self.keys)])]]


def tuples(frame: pd.DataFrame) -> list[tuple]:
    return list(zip(*(frame[name].tolist() for name in frame), strict=True))


@dataclass(frozen=True)
class _Reading:
    columns: np.ndarray
    values: Matrix
    settings: np.ndarray


class Collector:
    """Gathers the values of runs, which are added newest first, into a `Series` for each table."""

    def __init__(self) -> None:
        self._indexes = {table: _Index(key) for table, key in KEYS.items()}
        self.on_busy_cpu = 0  # timings that were left out for it
        self._settings: dict[str, int] = {}
        self._readings: list[dict[str, _Reading]] = []

    def add(self, run: Run) -> None:
        """Take a run's sound values. A damaged run raises UsageError, and adds none."""
        checks, timings = (_read(run, table) for table in KEYS)
        sound = {"checks": _is_ok(checks), "timings": _is_ok(timings)}
        unfinished = (
            frozenset() if run.complete else frozenset(tuples(run.missing[["table", "op", "backend"]]))
        )
        for op, backend in _unranked(_outcomes(checks), _outcomes(timings), unfinished):
            own = pc.and_(pc.equal(timings["op"], op), pc.equal(timings["backend"], backend))
            sound["timings"] = sound["timings"] & ~own.to_numpy()
        disturbed = timings["disturbed"].fill_null(False)
        busy = pc.or_(
            disturbed, pc.match_substring(timings["flags"], FEWER_THREADS).fill_null(False)
        ).to_numpy()
        self.on_busy_cpu += int((busy & sound["timings"]).sum())
        sound["timings"] = sound["timings"] & ~busy
        tables = {"checks": checks, "timings": timings}
        self._readings.append({name: self._reading(name, rows, sound[name]) for name, rows in tables.items()})

    def _reading(self, table: str, rows: pa.Table, sound: np.ndarray) -> _Reading:
        values = rows[_VALUES[table]].to_numpy()
        if table == "checks":
            values = np.maximum(values, SMALLEST_MARGIN)
        sound = sound & np.isfinite(values) & (values > 0)
        parts = (rows[name] for name in SETTINGS[table])
        joined = pc.binary_join_element_wise(*parts, "\n", null_handling="replace")
        coded = joined.combine_chunks().dictionary_encode()
        names = coded.dictionary.to_pylist()
        numbers = np.array(
            [self._settings.setdefault(name, len(self._settings)) for name in names], dtype=int
        )
        columns = self._indexes[table].columns(rows)
        return _Reading(columns[sound], values[sound], numbers[coded.indices.to_numpy()][sound])

    def series(self, table: str) -> tuple[Series, int]:
        """The series, oldest run first, and how many values had other settings than their series' newest."""
        index = self._indexes[table]
        values = np.full((len(self._readings), len(index.places)), np.nan)
        newest, set_aside = np.full(len(index.places), -1), 0
        for row, readings in zip(values[::-1], self._readings, strict=True):
            found = readings[table]
            known = newest[found.columns]
            newest[found.columns] = np.where(known < 0, found.settings, known)
            alike = newest[found.columns] == found.settings
            row[found.columns[alike]] = found.values[alike]
            set_aside += int((~alike).sum())
        keys = pd.DataFrame(list(index.places), columns=KEYS[table], dtype=str)
        every = Series(keys, values)
        return every.where(every.lengths > 0), set_aside


class _Index:
    def __init__(self, key: list[str]) -> None:
        self.key = key
        self.places: dict[tuple[str, ...], int] = {}
        self._layouts: list[tuple[pa.Table, np.ndarray]] = []

    def columns(self, rows: pa.Table) -> np.ndarray:
        keys = rows.select(self.key)
        for known, columns in self._layouts:
            if known.equals(keys):
                return columns
        listed = list(zip(*(column.to_pylist() for column in keys.columns), strict=True))
        if len(set(listed)) < len(listed):
            raise UsageError("it is damaged: a table holds the same row twice")
        columns = np.array([self.places.setdefault(key, len(self.places)) for key in listed], dtype=int)
        self._layouts = [(keys, columns), *self._layouts][:_LAYOUTS_KEPT]
        return columns


def _read(run: Run, table: str) -> pa.Table:
    text = [*KEYS[table], "status"]
    types = dict.fromkeys([*text, *SETTINGS[table]], pa.string()) | {_VALUES[table]: pa.float64()}
    types |= {"disturbed": pa.bool_(), "flags": pa.string()} if table == "timings" else {}
    rows = run.columns(table, pa.schema(types))
    if empty := [name for name in text if rows[name].null_count]:
        raise UsageError(f"it is damaged: its {table} have gaps in {', '.join(empty)}")
    return rows


def _is_ok(rows: pa.Table) -> np.ndarray:
    return pc.equal(rows["status"], "ok").to_numpy()


def _outcomes(rows: pa.Table) -> frozenset[tuple[str, ...]]:
    names = ["op", "backend", "status"]
    distinct = rows.group_by(names, use_threads=False).aggregate([])
    return frozenset(zip(*(distinct[name].to_pylist() for name in names), strict=True))


@functools.lru_cache(maxsize=64)
def _unranked(checks: frozenset, timings: frozenset, missing: frozenset) -> list[tuple[str, str]]:
    """`ranking.unranked`, cached, since most nights have the same outcomes."""
    checked, timed = (
        pd.DataFrame(list(rows), columns=["op", "backend", "status"]) for rows in (checks, timings)
    )
    return list(
        ranking.unranked(checked, timed, pd.DataFrame(list(missing), columns=["table", "op", "backend"]))
    )
