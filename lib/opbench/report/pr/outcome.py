"""comparison.json: all that a pull request's report is made from."""

import json
import math
import typing
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from opbench.changes.profile_records import Kind, ProfileChange
from opbench.errors import UsageError, describe_error
from opbench.statuses import Level
from opbench.store.files import slug, write_json

DEFAULT_THRESHOLD = 0.05
MOST_PLOTS = 4
MOST_PROFILE_PLOTS = 3  # backends
NEW_FAILURE, OLD_FAILURE, VANISHED, ADDED = "new_failure", "old_failure", "vanished", "added"
UNMEASURED, PASSED = "unmeasured", "passed"
# Warnings and refusals. Under `strict` they are failures, and only their `level` tells them apart.
NEW_CAVEAT, OLD_CAVEAT = "new_caveat", "old_caveat"

_FILE = "comparison.json"


@dataclass(frozen=True)
class Finding:
    """What the report says of one backend or op, apart from its times."""

    kind: str
    op: str
    backend: str  # empty: the whole op
    reason: str
    status: str = ""
    rows: int = 0
    case: str = ""  # the first of those rows
    command: str = ""  # runs that row again
    level: str = Level.FAILURE.value
    remedy: str = ""
    unexcused: str = ""  # for a failure that the base has too: why it counts as new all the same

    @property
    def subject(self) -> str:
        return f"{self.op} / {self.backend}" if self.backend else self.op


class SharedKind(StrEnum):
    """How both sides came to run the same file."""

    IGNORED = "ignored"  # by git, and so copied to the base
    WORKING_TREE = "working_tree"  # the base reached it there, as by an absolute path
    OUTSIDE = "outside"  # the repository
    INSTALLED = "installed"  # the repository's own package, by its name
    VERSION = "version"  # it only names one
    VOUCHED = "unchanged"  # the user says that the change does not affect it


HARMLESS = (SharedKind.VERSION, SharedKind.VOUCHED)


@dataclass(frozen=True)
class Shared:
    """Files that both sides ran, for one reason and in the same ops."""

    kind: str
    files: list[str]
    ops: list[str]


@dataclass(frozen=True)
class Timed:
    op: str
    backend: str
    dtype: str
    device: str
    shape: str
    variant: str
    direction: str
    clock: str
    head_us: float

    @property
    def case(self) -> str:
        parts = (self.dtype, self.shape, self.variant, self.direction)
        clock = () if self.device == "cpu" else (f"{self.clock} clock",)
        return ", ".join(part for part in (*parts, *clock) if part not in ("default", "forward"))


@dataclass(frozen=True)
class Change(Timed):
    """A timing that both sides have."""

    base_us: float
    verdict: str  # same, slower, faster or inconclusive
    ratio: float  # the working tree's time over the base's
    low: float
    high: float
    pair_ratios: list[float]  # one for each pair of workers
    flags: str


@dataclass(frozen=True)
class Outcome:
    base_name: str
    base_commit: str
    head_commit: str
    dirty: bool
    hardware: str
    threshold: float
    command: str
    complete: bool
    unchecked: bool  # nothing at all could be checked
    notes: list[str]
    findings: list[Finding]
    changes: list[Change]  # every row that both sides were timed on
    head_only: list[Timed]
    unusable_gpu: str = ""  # as in run.json; older files lack it
    gaps: str = ""  # the headline's sentences on what was not checked
    properties: list[str] = field(default_factory=list)  # a line for each backend
    profiles: list[ProfileChange] = field(default_factory=list)  # those that fail are `findings` too
    profiled: str = ""  # a sentence on what they cover
    shared: list[Shared] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]

    def new(self, level: Level) -> list[Finding]:
        """The causes of this level that the base does not have."""
        new = (f for f in self.findings if f.kind in (NEW_FAILURE, NEW_CAVEAT) and not f.unexcused)
        return [finding for finding in new if finding.level == level]

    @property
    def unexcused(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.unexcused]

    def shared_files(self, *, harmless: bool) -> list[Shared]:
        return [shared for shared in self.shared if (shared.kind in HARMLESS) == harmless]

    def is_regression(self, change: Change) -> bool:
        return change.verdict == "slower" and change.ratio > 1 + self.threshold

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changed if self.is_regression(change)]

    @property
    def changed(self) -> list[Change]:
        """Confirmed changes: regressions first, then by size."""
        confirmed = [change for change in self.changes if change.verdict in ("slower", "faster")]
        return sorted(confirmed, key=lambda c: (not self.is_regression(c), -abs(math.log(c.ratio))))

    @property
    def passed(self) -> bool:
        return self.complete and not (self.unchecked or self.of_kind(NEW_FAILURE) or self.regressions)

    def profile_changes(self, *kinds: Kind) -> list[ProfileChange]:
        return [change for change in self.profiles if change.kind in kinds]

    def plot_files(self, folder: Path) -> dict[str, Path]:
        """Where each plot is, by its caption."""
        names = [name for pair in self.profile_plots().values() for name in pair]
        return {name: folder / "plots" / f"{slug(name)}.png" for name in names} | self.timing_plots(folder)

    def profile_plots(self) -> dict[str, tuple[str, str]]:
        """For the backends whose counts moved most: the captions of their counts and of their source."""
        moved = dict.fromkeys(change.subject for change in self.profiles if change.counts)
        return {name: (f"{name}, counts", f"{name}, source") for name in list(moved)[:MOST_PROFILE_PLOTS]}

    def timing_plots(self, folder: Path) -> dict[str, Path]:
        """Where each of the most changed ops has its plot, and then each op with new timings."""
        ops = list(dict.fromkeys(row.op for row in (*self.changed, *self.head_only)))[:MOST_PLOTS]
        return {op: folder / "plots" / f"{slug(op)}-changes.png" for op in ops}

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Outcome":
        """Read comparison.json. Its types are checked, since a fork's code may have written it."""
        try:
            return _typed(cls, json.loads((folder / _FILE).read_bytes()))
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise UsageError(f"{folder / _FILE} is damaged or missing: {describe_error(error)}") from None


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        given = [f for f in fields(kind) if f.name in value or f.default is f.default_factory is MISSING]
        made = kind(**{f.name: _typed(f.type, value[f.name]) for f in given})
        if isinstance(made, Change) and not made.ratio > 0:
            raise ValueError(f"a ratio of {made.ratio}")
        return made
    if typing.get_origin(kind) is list and isinstance(value, list):
        return [_typed(typing.get_args(kind)[0], item) for item in value]
    if kind is float and type(value) in (int, float):
        return float(value)
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value
