"""`opbench tune`: from measured rows to the entries of a tuning table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from opbench.batch import confirming
from opbench.batch.rivals import REPEATABLE, Rival, Trial
from opbench.changes.unpaired import THRESHOLD
from opbench.dispatch.runners import Descriptor
from opbench.dispatch.tuning import table
from opbench.dispatch.tuning.table import Entry
from opbench.errors import UsageError, find_name
from opbench.sources import source
from opbench.sources.source import Source
from opbench.store import Run, ranking
from opbench.store.files import write_atomically
from opbench.store.journal import Row
from opbench.targets.calls import WITH
from opbench.text import plural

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
                kept = replace(usual, descriptor=Descriptor(name), default=name, speedup=1.0)
                entries.append(replace(kept, bucket=key[-1], fingerprints={}, sources={}))
        return entries

    def frame(self) -> pd.DataFrame:
        rows = [
            (e.op, e.direction, e.bucket, e.default, str(e.descriptor), f"{e.speedup:.2f}")
            for e in self.entries
        ]
        return pd.DataFrame(rows, columns=["op", "direction", "bucket", "default", "tuned", "speed-up"])

    def write(self, path: Path) -> None:
        require_replaceable(path)
        try:
            write_atomically(path, table.as_text([*self.entries, *self._exceptions()], self.source))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def require_replaceable(path: Path) -> None:
    """Raise UsageError if `path` holds something other than a tuning table."""
    try:
        if path.exists() and path.stat().st_size:
            table.read_entries(path)
    except ValueError as error:
        raise UsageError(f"will not overwrite it: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def from_runs(runs: Sequence[Run], clock: str, threshold: float, *, confirm: bool = True) -> Tuned:
    """Tune from stored runs. Where two measured the same bucket, the later in the list decides.

    With `confirm`, the backends that may beat the default are timed again here, in fresh workers.
    """
    for run in runs:
        if run.meta.get("kind") == "pr":
            raise UsageError(f"{run.path} compares two revisions; tune from a run of `opbench run`")
    whole = Tuned(", ".join(run.path.name for run in runs))
    for run in runs:
        buckets = _buckets(run.checks, run.timings, run.missing, clock)
        if confirm:
            rivals = [rival for bucket in buckets.values() for rival in bucket.rivals.values()]
            whole.notes += confirming.confirm(run, rivals, threshold)
        own = _decide(buckets, ranking.unranked(run.checks, run.timings, run.missing), threshold)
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
    """Tune from these rows alone. Nothing is measured again."""
    buckets = _buckets(checks, timings, missing, clock)
    return _decide(buckets, ranking.unranked(checks, timings, missing), threshold)


class _Bucket:
    """The timed cases of one bucket, and the backends that were timed against the default on all of them."""

    def __init__(self, cases: list[_Case]) -> None:
        self.cases = cases
        self.defaults = [next(iter(case.values()))["default_backend"] for case in cases]
        pairs = list(zip(cases, self.defaults, strict=True))
        self.absent = [default for case, default in pairs if default not in case]
        self.rivals = {
            name: Rival([Trial(case[name], case[default]) for case, default in pairs])
            for name in ([] if self.absent else cases[0])
            if name not in self.defaults and all(name in case for case in cases)
        }

    def without_disturbed(self) -> "_Bucket | None":
        cases = [{name: row for name, row in case.items() if row[REPEATABLE]} for case in self.cases]
        return _Bucket([case for case in cases if case]) if any(cases) else None


def _buckets(
    checks: pd.DataFrame, timings: pd.DataFrame, missing: pd.DataFrame | None, clock: str
) -> dict[tuple[str, ...], _Bucket]:
    if len(timings):
        timings = timings[timings["clock"] == find_name("clock", clock, list(timings["clock"].unique()))]
    buckets: dict[tuple[str, ...], dict[tuple[str, ...], _Case]] = defaultdict(lambda: defaultdict(dict))
    passed, passing = _passed(checks), ranking.passing(checks, timings, missing).reset_index(drop=True)
    passing[REPEATABLE] = passing.index.isin(ranking.repeatable(passing).index)
    for row in passing.to_dict("records"):
        is_checked = row["backend"] == ranking.REFERENCE or _checked_by(row) in passed
        if is_checked and not row["suspect"] and row["bucket"] and row["default_backend"]:
            case = tuple(row[name] for name in ranking.TIMED_CASE)
            buckets[tuple(row[name] for name in _BUCKET)][case][row["backend"]] = row
    return {key: _Bucket(list(cases.values())) for key, cases in buckets.items()}


def _decide(
    buckets: dict[tuple[str, ...], _Bucket], barred: dict[tuple[str, str], str], threshold: float
) -> Tuned:
    tuned, busy = Tuned(), 0
    failed = {
        (op, name) for (op, *_), each in buckets.items() for name in each.rivals if each.rivals[name].failure
    }
    for key, whole in buckets.items():
        bucket: _Bucket | None = whole
        if not any(rival.is_measured_again for rival in whole.rivals.values()):
            busy += sum(not row[REPEATABLE] for case in whole.cases for row in case.values())
            bucket = whole.without_disturbed()
        if bucket and bucket.absent:
            why = barred.get((key[0], bucket.absent[0]), "it was not both checked and timed")
            tuned.notes.append(f"{key[0]} is not tuned where its default is {bucket.absent[0]}: {why}.")
        elif bucket:
            rivals = [rival for name, rival in bucket.rivals.items() if (key[0], name) not in failed]
            tuned.buckets[key], tuned.defaults[key] = _winner(rivals, threshold), bucket.defaults[0]
    left_out = [f"Left out {plural(busy, 'timing')} taken on a busy CPU."] if busy else []
    tuned.notes = left_out + list(dict.fromkeys(tuned.notes))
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


def _winner(rivals: list[Rival], threshold: float) -> Entry | None:
    """The fastest of those that beat the default by `threshold`."""
    winners = [(speedup, rival) for rival in rivals if (speedup := rival.speedup(threshold))]
    if not winners:
        return None
    speedup, best = max(winners, key=lambda winner: winner[0])
    row, default = best.trials[0].row, best.trials[0].default
    rows = [each for trial in best.trials for each in (trial.row, trial.default)]
    sources = {each["backend"]: own for each in (row, default) if (own := _sources(each["backend"], rows))}
    fingerprints = {each["backend"]: each["fingerprint"] for each in (row, default)}
    return Entry(
        op=row["op"],
        device=row["device"].partition(":")[0],
        hardware=row["device_name"],
        direction=row["direction"],
        bucket=row["bucket"],
        descriptor=Descriptor.from_json(row["descriptor"]),
        default=default["backend"],
        speedup=round(speedup, 3),
        fingerprints=fingerprints | {name: source.fingerprint(name, own) for name, own in sources.items()},
        sources=sources,
    )


def _sources(backend: str, rows: list[Row]) -> tuple[Source, ...]:
    """All that the backend loaded on any of these cases. Older runs recorded none."""
    texts = {row["sources"] for row in rows if row["backend"] == backend and row.get("sources")}
    return tuple(sorted({each for text in texts for each in source.loads(text)}))
