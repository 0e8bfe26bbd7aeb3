"""The comment on a pull request, which is also summary.md."""

import sys
from collections.abc import Mapping, Sequence

from opbench.changes.profile_records import Kind, ProfileChange
from opbench.plots.units import format_us
from opbench.report.pr import shared_files
from opbench.report.pr.outcome import (
    ADDED,
    NEW_CAVEAT,
    NEW_FAILURE,
    OLD_CAVEAT,
    OLD_FAILURE,
    PASSED,
    UNMEASURED,
    VANISHED,
    Change,
    Finding,
    Outcome,
    Shared,
    Timed,
)
from opbench.statuses import Level
from opbench.table import Strong, Table
from opbench.text import fenced, first_few, listed, markdown, plural, printable

# GitHub takes 65,536 characters. Counting bytes is on the safe side, and the marker needs some room.
COMMENT_BYTES = 65_000
SHOWN = 10
_LONGEST_LISTS = (300, 100, 30, SHOWN, 3, 1)
_COLUMNS = ("op / backend", "case", "before", "after", "change", "interval", "")


def render(
    outcome: Outcome, plots: Mapping[str, str], remark: str = "", limit: int | None = COMMENT_BYTES
) -> str:
    """The comment as Markdown, with its lists cut to fit `limit` bytes. `plots` has addresses, by caption."""
    for most in _LONGEST_LISTS if limit else (sys.maxsize,):
        body = "\n\n".join(filter(None, _Comment(outcome, most).blocks(plots, remark))) + "\n"
        if limit is None or len(body.encode()) <= limit:
            break
    return body


def verdict(outcome: Outcome) -> str:
    slower = sum(change.verdict == "slower" for change in outcome.changed) - len(outcome.regressions)
    threshold = f"{100 * outcome.threshold:g}%"
    shared = {file for each in outcome.shared_files(harmless=False) for file in each.files}
    counted = (
        *((len(outcome.new(level)), f"new {level}", f"new {level}s") for level in Level),
        (len(outcome.unexcused), *(f"{n} that the base cannot excuse" for n in ("failure", "failures"))),
        (len(outcome.regressions), f"regression past {threshold}", f"regressions past {threshold}"),
        (len(outcome.of_kind(VANISHED)), "op or backend vanished", "ops or backends vanished"),
        (len(_never_ran(outcome)), "new backend never ran", "new backends never ran"),
        (slower, f"row slower within {threshold}", f"rows slower within {threshold}"),
        (sum(change.verdict == "faster" for change in outcome.changes), "row faster", "rows faster"),
        (len(_inconclusive(outcome)), "row inconclusive", "rows inconclusive"),
        (len(shared), "file shared by both sides", "files shared by both sides"),
    )
    parts = ["nothing could be checked"] if outcome.unchecked else []
    parts += [f"{count:,} {one if count == 1 else many}" for count, one, many in counted if count]
    parts += _profiles_in_brief(outcome)
    if not outcome.complete:
        return f"Incomplete: {', '.join(parts) or 'nothing found so far'}"
    if not outcome.changes:
        parts.append("no timings could be compared")
    elif not outcome.changed:
        what = "change in time" if outcome.profiles else "change"
        parts.append(f"no {what} confirmed in {plural(len(outcome.changes), 'row')}")
    return f"{'Passed' if outcome.passed else 'Failed'}: {', '.join(parts)}"


def _profiles_in_brief(outcome: Outcome) -> list[str]:
    moved = outcome.profile_changes(Kind.MOVED)
    worse = {change.subject for change in moved if change.is_worse}
    counted = {
        "GPU counts worse": worse,
        "GPU code changed": {change.subject for change in moved} - worse,
        "profiles not compared": {change.subject for change in outcome.profile_changes(Kind.NOT_COMPARED)},
    }
    parts = [f"{what} in {plural(len(own), 'backend')}" for what, own in counted.items() if own]
    is_same = outcome.profile_changes(Kind.UNCHANGED) and not outcome.profile_changes(Kind.UNFIT, Kind.NEW)
    return parts or (["machine code unchanged"] if is_same else [])


def _where(outcome: Outcome) -> str:
    named = "" if outcome.base_commit.startswith(outcome.base_name) else f" ({_cut(outcome.base_name)})"
    head = outcome.head_commit[:10] + (" with uncommitted changes" if outcome.dirty else "")
    return f"Base {outcome.base_commit[:10]}{named}, head {head}, on {_cut(outcome.hardware)}"


def _unusable_gpu(outcome: Outcome) -> str:
    return _cut(outcome.unusable_gpu, 400)


def _gaps(outcome: Outcome) -> str:
    return _cut(outcome.gaps, 800)


def in_words(outcome: Outcome) -> list[str]:
    """The comment in a few lines of plain text."""
    new = [finding for level in Level for finding in outcome.new(level)]
    causes = [f"{f.subject}: {about(f)}" for f in (*new, *outcome.unexcused)]
    found = [f"{f.subject}: {about(f)}" for f in outcome.of_kind(VANISHED)]
    changed = [f"{change.op} / {change.backend}: {describe(change)}" for change in outcome.changed]
    moved = list(map(str, outcome.profile_changes(Kind.MOVED, Kind.NOT_COMPARED, Kind.KNOWN)))
    lines = [*found[:SHOWN], *changed[:SHOWN], *moved[:SHOWN]]
    rest = len(found) + len(changed) + len(moved) - len(lines)
    lines = [*causes, *lines, *([f"and {rest:,} more"] if rest else [])]
    notes = [_cut(note, 400) for note in outcome.notes]
    notes += first_few([f"Both sides share {shared_files.describe(each, 3)}" for each in outcome.shared])
    notes += [shared_files.CONSEQUENCE] if outcome.shared_files(harmless=False) else []
    headline = " ".join(filter(None, [f"{verdict(outcome)}.", _unusable_gpu(outcome), _gaps(outcome)]))
    return [f"{headline} {_where(outcome)}.", *(f"  {_cut(line, 600)}" for line in lines), *notes]


def describe(change: Change) -> str:
    times = f"{format_us(change.base_us)} to {format_us(change.head_us)}"
    return f"{change.case}: {times}, {percent(change.ratio)} ({_interval(change)})"


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"{ratio:.3g}x"


class _Comment:
    def __init__(self, outcome: Outcome, most: int) -> None:
        self.outcome, self.most, self.is_uncut = outcome, most, most == sys.maxsize

    def blocks(self, plots: Mapping[str, str], remark: str) -> list[str]:
        outcome = self.outcome
        sign = "✅" if outcome.passed else "❌" if outcome.complete else "⚠️"
        has_doubts = any(change.is_worse or change.kind == Kind.NOT_COMPARED for change in outcome.profiles)
        shared, harmless = (outcome.shared_files(harmless=each) for each in (False, True))
        if outcome.passed and (outcome.unusable_gpu or outcome.new(Level.WARNING) or has_doubts or shared):
            sign = "⚠️"
        headline = f"{verdict(outcome)}. {markdown(_unusable_gpu(outcome))}".rstrip()
        of_profiles = {name for pair in outcome.profile_plots().values() for name in pair}
        images = {
            name: f"![{markdown(_cut(name))}: what changed]({address})" for name, address in plots.items()
        }
        return [
            f"{sign} **{headline}** {markdown(f'{_gaps(outcome)} {_where(outcome)}'.lstrip())}.",
            *(self._findings(f"New {level}s", outcome.new(level)) for level in Level),
            self._findings("Failures that the base cannot excuse", outcome.unexcused),
            self._findings("Vanished", outcome.of_kind(VANISHED)),
            f"#### Shared by both sides\n\n{self._shared(shared)}\n\n{shared_files.CONSEQUENCE}"
            if shared
            else "",
            *(f"> {markdown(_cut(note, 400))}" for note in outcome.notes[: min(self.most, SHOWN)]),
            self._changed(),
            *(image for name, image in images.items() if name not in of_profiles),
            self._profiles(),
            *(image for name, image in images.items() if name in of_profiles),
            remark and f"*{markdown(_cut(remark, 400))}*",
            self._folded_rows("Inconclusive", _inconclusive(outcome)),
            self._folded_rows(
                "Unchanged", [change for change in outcome.changes if change.verdict == "same"]
            ),
            self._findings("Failing at the base too", outcome.of_kind(OLD_FAILURE)),
            self._known(),
            self._findings("New, so with no base to compare with", outcome.of_kind(ADDED)),
            self._head_only(),
            self._folded_changes("Findings in new GPU code", outcome.profile_changes(Kind.NEW)),
            self._unmeasured(),
            _folded("Shared by both sides, with no bearing", self._shared(harmless)),
            self._properties(),
            self._method(),
        ]

    def _findings(self, title: str, findings: Sequence[Finding]) -> str:
        return f"#### {title}\n\n{self._items(findings)}" if findings else ""

    def _shared(self, groups: Sequence[Shared]) -> str:
        most = self.most if self.is_uncut else min(self.most, SHOWN)
        lines = [f"- {markdown(shared_files.describe(each, most))}" for each in groups[: self.most]]
        return "\n".join(lines) + self._left_out(len(groups))

    def _profiles(self) -> str:
        outcome = self.outcome
        told = outcome.profile_changes(Kind.MOVED) + outcome.profile_changes(Kind.NOT_COMPARED, Kind.KNOWN)
        shown = min(self.most, SHOWN)
        same: dict[str, list[str]] = {}
        for change in outcome.profile_changes(Kind.UNCHANGED):
            same.setdefault(change.text, []).append(_cut(change.subject))
        blocks = [self._changes(told[:shown]), self._folded_changes("More of them", told[shown:])]
        blocks += [
            markdown(f"{_cut(text).capitalize()}: {listed(subjects, shown)}.")
            for text, subjects in list(same.items())[:shown]
        ]
        if not any(blocks):
            return ""
        about = f"Counts from the compiler and the emulator, not times. {_cut(outcome.profiled, 300)}"
        return "\n\n".join(filter(None, ["#### GPU kernels", *blocks, f"*{markdown(about.rstrip())}*"]))

    def _folded_changes(self, title: str, changes: Sequence[ProfileChange]) -> str:
        return _folded(f"{title}: {len(changes):,}", self._changes(changes))

    def _changes(self, changes: Sequence[ProfileChange]) -> str:
        lines = [
            f"- **{markdown(_cut(change.subject))}**: {markdown(_cut(change.about, 700))}"
            for change in changes[: self.most]
        ]
        return "\n".join(lines) + self._left_out(len(changes))

    def _known(self) -> str:
        findings = self.outcome.of_kind(OLD_CAVEAT)
        return _folded(f"Warnings and refusals at the base too: {len(findings):,}", self._items(findings))

    def _properties(self) -> str:
        lines = [f"- {markdown(_cut(line, 200))}" for line in self.outcome.properties[: self.most]]
        return _folded("Determinism and batch invariance", "\n".join(lines))

    def _items(self, findings: Sequence[Finding]) -> str:
        lines = []
        for finding in findings[: self.most]:
            lines.append(f"- **{markdown(_cut(finding.subject))}**: {markdown(about(finding))}")
            if finding.command and finding.kind == NEW_FAILURE:
                lines.append(fenced(finding.command, indent="  "))
        return "\n".join(lines) + self._left_out(len(findings))

    def _left_out(self, count: int) -> str:
        return f"\n\n{count - self.most:,} more are in the run's report.html." if count > self.most else ""

    def _changed(self) -> str:
        if not (changed := self.outcome.changed):
            return ""
        shown = min(self.most, SHOWN)
        rest = self._folded_rows("More changed rows", changed[shown:])
        return f"#### Changed timings\n\n{self._table(changed[:shown])}" + (f"\n\n{rest}" if rest else "")

    def _folded_rows(self, title: str, changes: Sequence[Change]) -> str:
        return _folded(f"{title}: {len(changes):,}", self._table(changes)) if changes else ""

    def _table(self, changes: Sequence[Change]) -> str:
        lines = []
        for change in changes[: self.most]:
            is_regression = self.outcome.is_regression(change)
            word = "regression" if is_regression else _cut(change.verdict)
            word += f" ({_cut(change.flags)})" if change.flags else ""
            times = (format_us(change.base_us), format_us(change.head_us), percent(change.ratio))
            lines.append(
                (*_subject(change), *times, _interval(change), Strong(word) if is_regression else word)
            )
        return Table(_COLUMNS, lines, right=_COLUMNS[2:5]).markdown() + self._left_out(len(changes))

    def _head_only(self) -> str:
        if not (rows := self.outcome.head_only):
            return ""
        lines = [(*_subject(row), format_us(row.head_us)) for row in rows[: self.most]]
        table = Table((*_COLUMNS[:2], "time"), lines, right=["time"]).markdown()
        return _folded(
            f"Timed with no base to compare with: {len(rows):,}", table + self._left_out(len(rows))
        )

    def _unmeasured(self) -> str:
        findings = self.outcome.of_kind(UNMEASURED)
        return _folded(f"Not measured: {plural(sum(f.rows for f in findings), 'row')}", self._items(findings))

    def _method(self) -> str:
        passed = sum(finding.rows for finding in self.outcome.of_kind(PASSED))
        compared = len(self.outcome.changes)
        method = (
            f"Checks passed: {passed:,}. Timings compared: {compared:,}, with samples interleaved. "
            "A changed row was confirmed in fresh workers, and its interval allows for the number of rows; "
            "other intervals are 95%. To reproduce:"
        )
        return f"{method}\n\n{fenced(self.outcome.command)}"


def about(finding: Finding) -> str:
    """The finding on one line, without its subject."""
    return _cause(finding) + (f" ({_cut(finding.unexcused, 300)})" if finding.unexcused else "")


def _cause(finding: Finding) -> str:
    first, *rest = finding.reason.split("\n")
    first = first.removesuffix(" The log ends:")
    if first.endswith(":"):  # a compiler's message follows
        first += next((f" {line}" for line in rest if "error" in line), "")
    reason = _cut(first, 300)
    if not finding.rows:
        return reason
    rows = plural(finding.rows, "row")
    if finding.level == Level.REFUSAL:
        return reason
    if finding.kind in (NEW_FAILURE, OLD_FAILURE, NEW_CAVEAT, OLD_CAVEAT):
        what = "warning" if finding.level == Level.WARNING else _cut(finding.status)
        remedy = finding.remedy and f". Remedy: {_cut(finding.remedy, 200)}"
        return f"{what} in {rows}, first at {_cut(finding.case, 160)}: {reason}{remedy}"
    return f"{rows}, {reason}"


def _never_ran(outcome: Outcome) -> set[str]:
    ran = {finding.subject for finding in outcome.findings if finding.kind in (PASSED, NEW_FAILURE)}
    return {finding.subject for finding in outcome.of_kind(ADDED) if finding.backend} - ran


def _inconclusive(outcome: Outcome) -> list[Change]:
    rows = [change for change in outcome.changes if change.verdict == "inconclusive"]
    return sorted(rows, key=lambda change: -change.ratio)


def _interval(change: Change) -> str:
    return f"{percent(change.low)} to {percent(change.high)}"


def _cut(line: str, limit: int = 100) -> str:
    return printable(line, limit)


def _subject(row: Timed) -> tuple[str, str]:
    return _cut(f"{row.op} / {row.backend}", 160), _cut(row.case, 160)


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" if body else ""
