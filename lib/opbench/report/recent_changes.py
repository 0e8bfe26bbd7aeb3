"""What broke, slowed or changed in a run, compared with the earlier runs in its results folder."""

import contextlib
from dataclasses import dataclass, field
from functools import cached_property

from opbench.changes import profile_records, profiles
from opbench.changes.profile_records import ProfileChange
from opbench.changes.statuses import Kind, StatusChange, between_runs
from opbench.errors import UsageError, describe_error
from opbench.report import dispatch, findings
from opbench.report import profiles as own_profiles
from opbench.report.history import HistoryReport
from opbench.report.slowdowns import Slowdown, slowdowns
from opbench.statuses import Level
from opbench.store import Run, environment
from opbench.store.history import read_history
from opbench.store.series import tuples
from opbench.text import first_few, plural, printable

RUNS = 90  # a report costs the same however old the folder is

_CHANGED = "Newly broken, vanished or mended"
_OF_THE_RUN = (profile_records.Kind.KNOWN, profile_records.Kind.NEW)  # its own section has these
_CHANGE_WORDS = {
    Kind.BROKE: "newly {status}",
    Kind.WARNED: "a new warning",
    Kind.REFUSED: "a new refusal",
    Kind.STILL_FAILING: "still {status}",
    Kind.FIXED: "passes again",
}


@dataclass
class RecentChanges:
    run: Run
    choices: dispatch.Choices
    earlier: HistoryReport | None = None  # the history; None without an earlier run of this hardware
    previous: Run | None = None  # what `environment` compares with
    changes: list[StatusChange] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)
    environment: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    profiles: list[ProfileChange] = field(default_factory=list)
    toolkit: str = ""  # a sentence, if it changed while the profiles moved

    @property
    def profile_moves(self) -> list[ProfileChange]:
        return [each for each in self.profiles if each.kind != profile_records.Kind.UNCHANGED]

    @property
    def _concerns(self) -> list[str]:
        groups = {
            "Vanished": [(each.op, each.backend) for each in self.changes if each.kind == Kind.VANISHED],
            "No longer fits or compiles": [(each.op, each.backend) for each in self.profiles if each.fails],
            "GPU counts worse": [(each.op, each.backend) for each in self.profiles if each.is_worse],
            "Slower": [(each.op, each.backend) for each in self.slowdowns if each.is_confirmed],
        }
        if not groups["Slower"]:
            groups["Perhaps slower"] = [(each.op, each.backend) for each in self.slowdowns]
        return [f"{name}: {findings.first_of(pairs)}." for name, pairs in groups.items() if pairs]

    @property
    def title(self) -> str:
        own = findings.result(self.run)
        own = own.replace("Passed: no", "No", 1) if self.run.ok and self._concerns else own
        return " ".join(filter(None, [own, *self._concerns, findings.unusable_gpu(self.run)]))

    @cached_property
    def gaps(self) -> str:
        return findings.gaps(self.run)

    @property
    def verdict(self) -> str:
        return f"{self.title} {self.gaps}".rstrip()

    @property
    def tone(self) -> str:
        if findings.failures(self.run) or own_profiles.failures(self.run):
            return "bad"
        has_doubts = (
            self._concerns or findings.unusable_gpu(self.run) or findings.problems(self.run)[Level.WARNING]
        )
        return "good" if self.run.ok and not has_doubts else "partial"

    @property
    def commits(self) -> str:
        return environment.commit_range(self.previous.meta, self.run.meta) if self.previous else ""

    @property
    def drifted(self) -> list[str]:
        """For each backend whose error has grown, the check nearest to its limit."""
        if not self.earlier:
            return []
        rows = self.earlier.drift()[
            self.earlier.history.errors.is_current[self.earlier.grown_errors["column"].tolist()]
        ]
        return [
            f"{row['op']} / {row['backend']}: margin {row['margin']} at {row['case']}; {row['commits']}"
            for row in rows.drop_duplicates(["op", "backend"]).to_dict("records")
        ]

    def sections(self) -> dict[str, list[str]]:
        """Title -> lines, of the sections that have any."""
        sections = {
            _CHANGED: [
                change_in_words(change) for change in self.changes if change.kind != Kind.STILL_FAILING
            ],
            "Regressions": [
                f"{each.title}{'' if each.is_confirmed else ' (unconfirmed)'}, {each.detail}. {each.when}"
                for each in self.slowdowns
            ],
            "Moved in the GPU kernels": [*filter(None, [self.toolkit]), *map(str, self.profile_moves)],
            "Numerical error has grown": self.drifted,
            "Dispatch misses the fastest correct backend": [
                f"{m.title}: {m.detail}" for m in self.choices.misses
            ],
            "Changed in the environment": self.environment,
        }
        return {title: lines for title, lines in sections.items() if lines}

    def in_words(self) -> list[str]:
        lines = list(self.warnings)
        for title, own in self.sections().items():
            lines += [f"{title}:", *(f"  {line}" for line in (own if title == _CHANGED else first_few(own)))]
        return [printable(line) for line in lines]


def of_run(run: Run) -> RecentChanges:
    run.require_described()
    recent = RecentChanges(run, dispatch.choices(run))
    if run.meta.get("kind") or (run.checks.empty and run.timings.empty):
        return recent
    try:
        _compare_with_history(recent)
    except Exception as error:  # whatever earlier runs hold, they must not cost tonight's report
        return RecentChanges(
            run, recent.choices, warnings=[f"Earlier runs were not compared: {describe_error(error)}"]
        )
    return recent


def _compare_with_history(recent: RecentChanges) -> None:
    run = recent.run
    history = read_history(run.path.parent, run, RUNS)
    skipped = dict(history.skipped)
    earlier = _baseline(run, history.runs[:-1], skipped)
    recent.warnings = first_few([f"Skipped the run {name}: {why}" for name, why in skipped.items()])
    if earlier:
        recent.earlier, recent.previous = HistoryReport(history), earlier[-1]
        recent.changes = between_runs(earlier, run)
        recent.slowdowns = slowdowns(recent.earlier)
        if profiled := [each for each in earlier if len(each.profiles)]:
            found = profiles.between_runs(profiled, run)
            recent.profiles = [each for each in found if each.kind not in _OF_THE_RUN]
            recent.toolkit = profiles.toolkit_change(profiled[-1], run) if recent.profile_moves else ""
    elif history.elsewhere:
        recent.previous = history.elsewhere[-1]
    if recent.previous:
        differences = environment.differences(recent.previous.meta, run.meta)
        recent.environment = [*map(str, differences)]
        with contextlib.suppress(UsageError):  # a run of other hardware has not been read through
            recent.environment += _availability_changes(recent.previous, run)


def _baseline(run: Run, earlier: list[Run], skipped: dict[str, str]) -> list[Run]:
    """The last complete run and those since; of the same params file, if there are any."""
    alike = [each for each in earlier if each.meta.get("params_file") == run.meta.get("params_file")]
    chosen: list[Run] = []
    for each in reversed(alike or earlier):
        try:
            each.checks, each.timings, each.profiles  # noqa: B018 (a history reads only some columns)
        except UsageError as error:
            skipped[each.path.name] = str(error)
            continue
        chosen.insert(0, each)
        if each.complete:
            break
    return chosen


def _availability_changes(previous: Run, run: Run) -> list[str]:
    columns = ["op", "backend", "available"]
    before = {(op, backend): was for op, backend, was in tuples(previous.availability[columns])}
    ops: dict[tuple[str, bool], list[str]] = {}
    for op, backend, now in tuples(run.availability[columns]):
        if before.get((op, backend), now) != now:
            ops.setdefault((backend, now), []).append(op)
    return [
        f"{backend} is {'now' if now else 'no longer'} available for {', '.join(names)}"
        for (backend, now), names in ops.items()
    ]


def change_in_parts(change: StatusChange) -> dict[str, str]:
    status = "failing" if change.status in ("error", "timeout", "crashed") else change.status
    is_caveat = change.level in (Level.WARNING, Level.REFUSAL)
    rows = plural(change.count, "row")
    case = ", ".join(part for part in (*change.case[:1], *change.case[2:]) if part not in ("", "default"))
    reason = findings.first_line(change.reason)
    detail = f"{rows}: {reason}" if change.kind == Kind.VANISHED else rows
    if is_caveat:
        detail = f"{rows}, such as {case}: {reason}"
    elif change.kind in (Kind.BROKE, Kind.STILL_FAILING):
        detail = f"{rows}, such as {case}: " + (
            reason if status == change.status else f"{change.status}: {reason}"
        )
    what = _CHANGE_WORDS.get(change.kind, change.kind).format(status=status)
    if is_caveat and change.kind == Kind.STILL_FAILING:
        what = f"still a {change.level}"
    subject = " / ".join(filter(None, [change.op, change.backend]))
    return {"kind": change.kind, "op": change.op, "subject": subject, "what": what, "detail": detail}


def change_in_words(change: StatusChange) -> str:
    return "{subject}: {what} in {detail}".format_map(change_in_parts(change))
