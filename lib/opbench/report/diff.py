"""What `opbench diff` prints."""

import numpy as np
import pandas as pd

from opbench.changes import profiles, statuses
from opbench.changes.profile_records import Kind
from opbench.changes.runs import Diff
from opbench.changes.unpaired import SLOWEST_MACHINE, THRESHOLD
from opbench.plots.units import format_us
from opbench.report import findings
from opbench.report.history import change
from opbench.report.recent_changes import change_in_words
from opbench.store import Run
from opbench.store.series import tuples
from opbench.text import plural, printable

MOST_TIMINGS = 30  # of the slower, and of the faster

_HEADINGS = {
    "broke": "Newly failing",
    "vanished": "Vanished",
    "warned": "New warning",
    "refused": "New refusal",
}


def verdict(diff: Diff) -> str:
    parts = _named([each for each in diff.changes if each.fails])
    for kind, heading in ((Kind.UNFIT, "No longer fits or compiles"), (Kind.OVER_LIMIT, "Beyond a limit")):
        if pairs := [(each.op, each.backend) for each in diff.profiles if each.kind == kind]:
            parts.append(f"{heading}: {findings.first_of(pairs)}.")
    if len(diff.regressions):
        parts.append(f"Slower: {findings.first_of(tuples(diff.regressions[['op', 'backend']]))}.")
    if diff.nothing_compared:
        parts.append("Nothing could be compared: no row ran in both.")
    if not diff.head.complete:
        parts.append("HEAD is incomplete.")
    if not parts and (diff.timings.rows.empty or not diff.same_hardware):
        parts.append("No new failure. Speed was not judged.")
    elif not parts:
        parts.append("No new failure, and nothing is slower beyond the noise.")
    if worse := [(each.op, each.backend) for each in diff.profiles if each.is_worse]:
        parts.append(f"GPU counts worse: {findings.first_of(worse)}.")
    return " ".join([*parts, *_named([each for each in diff.changes if not each.fails])])


def _named(changes: list[statuses.StatusChange]) -> list[str]:
    return [
        f"{heading}: {findings.first_of(pairs)}."
        for kind, heading in _HEADINGS.items()
        if (pairs := [(each.op, each.backend) for each in changes if each.kind == kind])
    ]


def opening(diff: Diff) -> list[str]:
    lines = [verdict(diff), _described("BASE", diff.base), _described("HEAD", diff.head)]
    for kind, heading in (
        ("hardware", "Hardware differs"),
        ("versions", "Versions differ"),
        ("params", "Params differ"),
    ):
        if own := [str(each).removeprefix("params: ") for each in diff.differences if each.kind == kind]:
            lines.append(f"{heading}: {'; '.join(own)}.")
    old, new = (set(findings.devices(run)) for run in (diff.base, diff.head))
    if not diff.same_hardware:
        lines.append("The times below compare two machines, so they do not count as regressions.")
    elif old and new and old != new:
        lines.append("The runs were measured on different devices of the same model.")
    if diff.changes:
        lines += ["", *map(change_in_words, diff.changes)]
    if moved := _profiles(diff):
        lines += ["", *moved]
    return [printable(line) for line in lines]


def _profiles(diff: Diff) -> list[str]:
    if not diff.profiles:
        has_any = any((run.profiles["launches"] != "").any() for run in (diff.base, diff.head))
        return ["GPU kernels were not compared: no call was profiled in both runs."] if has_any else []
    has_moved = any(each.kind != Kind.UNCHANGED for each in diff.profiles)
    toolkit = profiles.toolkit_change(diff.base, diff.head) if has_moved else ""
    return [f"GPU kernels (counts, not times). {toolkit}".rstrip(), *(f"  {each}" for each in diff.profiles)]


def _described(name: str, run: Run) -> str:
    parts = [
        f"{run.started:%Y-%m-%d %H:%M} UTC",
        findings.commit_in_words(run.meta),
        findings.machine_in_words(run.meta),
    ]
    lacking = [] if run.complete else [f"incomplete, {plural(len(run.missing), 'row')} missing"]
    return f"{name} {run.path.name}: {', '.join([*parts, *lacking])}"


def changed_timings(diff: Diff) -> pd.DataFrame:
    rows = diff.timings.rows.sort_values("ratio", ascending=False)
    slower, faster = (rows[rows["verdict"] == name] for name in ("slower", "faster"))
    lines = [
        (
            *(row["op"], row["backend"], findings.case_in_words(row)),
            format_us(row["before_us"]),
            format_us(row["after_us"]),
            f"{row['ratio']:.2f} [{row['low']:.2f}, {row['high']:.2f}]",
            row["verdict"],
        )
        for part in (slower.head(MOST_TIMINGS), faster.tail(MOST_TIMINGS))
        for row in part.to_dict("records")
    ]
    return pd.DataFrame(lines, columns=["op", "backend", "case", "before", "after", "time ratio", "verdict"])


def closing(diff: Diff) -> list[str]:
    lines = _tally(diff) if len(diff.timings.rows) else ["No timing could be compared."]
    if diff.not_compared:
        lines.append(
            f"Not compared: {'; '.join(f'{count:,} {why}' for why, count in diff.not_compared.items())}."
        )
    if len(diff.errors):
        lines.append(
            f"Error has at least doubled in {plural(len(diff.errors), 'check')} (a margin of 1 fails):"
        )
        lines += [
            f"  {row['op']} / {row['backend']}: margin {row['before']:.2g} → {row['after']:.2g} "
            f"at {findings.case_in_words(row)}"
            for row in diff.errors.drop_duplicates(["op", "backend"]).to_dict("records")
        ]
    return [printable(line) for line in lines]


def _tally(diff: Diff) -> list[str]:
    judged, rows = diff.timings, diff.timings.rows
    counts = rows["verdict"].value_counts()
    tally = ", ".join(
        f"{counts.get(name, 0):,} {name}" for name in ("slower", "faster", "same", "inconclusive")
    )
    is_cut = max(counts.get("slower", 0), counts.get("faster", 0)) > MOST_TIMINGS
    source = "as earlier runs show" if judged.is_measured else "a guess, with so few earlier runs"
    lines = [
        f"{plural(len(rows), 'timing')}: {tally}."
        + (" The table has the largest changes." if is_cut else ""),
        f"A timing moves by {judged.noise:.1%} between runs ({source}). A change shows from about "
        f"{change(judged.seen_in_most)} in most rows of a backend, and {change(judged.seen_in_one)} in "
        "a single row. `opbench pr` interleaves two revisions, and sees smaller ones.",
    ]
    if diff.same_hardware and len(doubtful := rows[rows["is_doubtful"]]):
        row = doubtful.loc[doubtful["ratio"].idxmax()].to_dict()
        lines.append(
            f"Perhaps slower, or outliers: {plural(len(doubtful), 'row')}. The largest is {row['op']} / "
            f"{row['backend']}, {change(row['ratio'])} at {findings.case_in_words(row)}."
        )
    moved = [f"{op} {change(shift)}" for op, shift in judged.shifts.items() if abs(np.log(shift)) > THRESHOLD]
    if moved and diff.same_hardware:
        discounted = f"put down to the machine, up to a factor of {SLOWEST_MACHINE:g}"
        cause = discounted if judged.discounts_shifts else "counted, since the versions differ"
        lines.append(f"The reference moved with the other backends ({', '.join(moved)}). That is {cause}.")
    return lines
