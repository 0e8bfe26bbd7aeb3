"""`opbench tune`: from measured rows to the entries of a tuning table."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from opbench.changes.unpaired import THRESHOLD
from opbench.dispatch.runners import Descriptor
from opbench.dispatch.tuning import table
from opbench.dispatch.tuning.table import Entry
from opbench.errors import UsageError, find_name
from opbench.store import Run, ranking
from opbench.store.files import write_atomically
from opbench.store.journal import Row
from opbench.targets.calls import WITH
from opbench.text import plural
from opbench.timing.statistics import Estimate, ratio

_BUCKET = ("op", "device_name", "direction", "bucket")
_Case = dict[str, Row]  # by backend


@dataclass
class Tuned:
    """The choice for each bucket that could be judged, and notes on those that could not."""

    source: str = ""
    buckets: dict[tuple[str, ...], Entry | None] = field(default_factory=dict)  # None: the default stays
    notes: list[str] = field(default_factory=list)
    defaults: dict[tuple[str, ...], str] = field(default_factory=dict)  # by bucket

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self.buckets.values() if entry]

    @property
    def judged(self) -> int:
        return len(self.buckets)

    def _exceptions(self) -> list[Entry]:
        """Entries that keep a strided bucket's default, or it would follow the contiguous bucket's winner."""
        entries = []
        for key, entry in self.buckets.items():
            if entry is None and (usual := self.buckets.get((*key[:-1], table.contiguous(key[-1])))):
                name = self.defaults[key]
                kept = replace(usual, descriptor=Descriptor(name), default=name, speedup=1.0, fingerprints={})
                entries.append(replace(kept, bucket=key[-1]))
        return entries

    def frame(self) -> pd.DataFrame:
        rows = [
            (e.op, e.direction, e.bucket, e.default, str(e.descriptor), f"{e.speedup:.2f}")
            for e in self.entries
        ]
        return pd.DataFrame(rows, columns=["op", "direction", "bucket", "default", "tuned", "speed-up"])

    def write(self, path: Path) -> None:
        try:
            if path.exists() and path.stat().st_size:
                table.read_entries(path)
            write_atomically(path, table.as_text([*self.entries, *self._exceptions()], self.source))
        except ValueError as error:
            raise UsageError(f"will not overwrite it: {error}") from None
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def from_runs(runs: Sequence[Run], clock: str, threshold: float) -> Tuned:
    """Tune from stored runs. Where two measured the same bucket, the later in the list decides."""
    whole = Tuned(", ".join(run.path.name for run in runs))
    for run in runs:
        if run.meta.get("kind") == "pr":
            raise UsageError(f"{run.path} compares two revisions; tune from a run of `opbench run`")
        own = from_rows(run.checks, run.timings, run.missing, clock=clock, threshold=threshold)
        whole.buckets |= own.buckets
        whole.defaults |= own.defaults
        whole.notes += own.notes + ([] if run.complete else [f"{run.path.name} is incomplete."])
    return whole


def from_rows(
    checks: pd.DataFrame,
    timings: pd.DataFrame,
    missing: pd.DataFrame | None = None,
    *,
    clock: str = "wall",
    threshold: float = THRESHOLD,
) -> Tuned:
    if len(timings):
        timings = timings[timings["clock"] == find_name("clock", clock, list(timings["clock"].unique()))]
    buckets: dict[tuple[str, ...], dict[tuple[str, ...], _Case]] = defaultdict(lambda: defaultdict(dict))
    passed, passing = _passed(checks), ranking.passing(checks, timings, missing)
    usable = ranking.repeatable(passing)
    for row in usable.to_dict("records"):
        is_checked = row["backend"] == ranking.REFERENCE or _checked_by(row) in passed
        if is_checked and not row["suspect"] and row["bucket"] and row["default_backend"]:
            case = tuple(row[name] for name in ranking.TIMED_CASE)
            buckets[tuple(row[name] for name in _BUCKET)][case][row["backend"]] = row
    tuned, barred = Tuned(), ranking.unranked(checks, timings, missing)
    if busy := len(passing) - len(usable):
        tuned.notes.append(f"Left out {plural(busy, 'timing')} taken on a busy CPU.")
    for key, by_case in buckets.items():
        cases = list(by_case.values())
        defaults = [next(iter(case.values()))["default_backend"] for case in cases]
        if absent := [name for name, case in zip(defaults, cases, strict=True) if name not in case]:
            why = barred.get((key[0], absent[0]), "it was not both checked and timed")
            tuned.notes.append(f"{key[0]} is not tuned where its default is {absent[0]}: {why}.")
        else:
            tuned.buckets[key], tuned.defaults[key] = _winner(cases, defaults, threshold), defaults[0]
    tuned.notes = list(dict.fromkeys(tuned.notes))
    return tuned


def _passed(checks: pd.DataFrame) -> set[tuple[Any, ...]]:
    """The keys of the checks that passed natively. An emulated check says nothing of the GPU's code."""
    rows = checks[(checks["status"] == "ok") & (checks["mode"] == "native")]
    gradients = rows["probe"].str.startswith("gradient.")
    variants = [variant.partition(WITH)[0] for variant in rows["variant"]]
    return set(zip(rows["op"], rows["backend"], rows["dtype"], variants, gradients, strict=True))


def _checked_by(row: Row) -> tuple[Any, ...]:
    variant = row["variant"].partition(WITH)[0]  # a model's call counts under the op's own variant
    return row["op"], row["backend"], row["dtype"], variant, row["direction"] != "forward"


def _winner(cases: list[_Case], defaults: list[str], threshold: float) -> Entry | None:
    """The fastest of those that surely beat the default, by `threshold`, on every shape in the bucket."""
    speedups = {}
    for name in [name for name in cases[0] if all(name in case for case in cases)]:
        ratios = [
            _time_ratio(case[name], case[default]) for case, default in zip(cases, defaults, strict=True)
        ]
        if all(each.high * (1 + threshold) < 1 for each in ratios):
            speedups[name] = 1 / statistics.geometric_mean(each.value for each in ratios)
    if not speedups:
        return None
    best = max(speedups, key=speedups.__getitem__)
    row, default = cases[0][best], cases[0][defaults[0]]
    return Entry(
        op=row["op"],
        device=row["device"].partition(":")[0],
        hardware=row["device_name"],
        direction=row["direction"],
        bucket=row["bucket"],
        descriptor=Descriptor.from_json(row["descriptor"]),
        default=defaults[0],
        speedup=round(speedups[best], 3),
        fingerprints={each["backend"]: each["fingerprint"] for each in (row, default)},
    )


def _time_ratio(row: Row, default: Row) -> Estimate:
    """`row`'s time over `default`'s: from paired samples, unless a crash or a resume parted the two."""
    if len(row["samples_us"]) == len(default["samples_us"]):
        return ratio(list(row["samples_us"]), list(default["samples_us"]))
    value = row["median_us"] / default["median_us"]
    return Estimate(value, row["low_us"] / default["high_us"], row["high_us"] / default["low_us"])
