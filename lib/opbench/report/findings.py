"""What a run found, as small tables and sentences. The page, the summary and the terminal all say this."""

import functools
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from opbench.changes.statuses import StatusChange
from opbench.plots.baselines import (
    has_disturbed_speedup,
    without_disturbed_speedups,
)
from opbench.report import profiles
from opbench.report.overview import OVER_REFERENCE

# Notebooks, and users' copies of them, find these three here.
from opbench.report.overview import baselines as baselines
from opbench.report.overview import not_installed as not_installed
from opbench.report.overview import overview as overview
from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.statuses import (
    FAILURES,
    OF_THE_OP,
    REFERENCE_CRASHED,
    REFUSED,
    WARNED,
    Cause,
    Level,
)
from opbench.store import Run, ranking
from opbench.store.series import KEYS
from opbench.text import first_few, listed, plural, printable
from opbench.validation import coverage, results, wording
from opbench.validation.grouping import CauseGroup, blame, by_cause, grouped, records

_CASE_COLUMNS = ("probe", "dtype", "shape", "variant", "direction", "clock")


@dataclass(frozen=True)
class Problem:
    """One cause of failures, warnings or refusals in one backend."""

    group: CauseGroup
    stage: str  # "validation", "timing" or "profiling"

    @property
    def title(self) -> str:
        first = self.group.first
        subject, rows = f"{first['op']} / {first['backend']}", plural(len(self.group.findings), "row")
        if self.group.level == Level.REFUSAL:
            return f"{subject}: refuses {self.group.refused()}"
        if first["cause"] == Cause.LOAD_FAILURE:
            return f"{first['op']}: {first['status']} on import"
        if first["cause"] in OF_THE_OP:  # the reason says which part of it
            subject = first["op"]
        what = "warning" if self.group.level == Level.WARNING else first["status"]
        return f"{subject}: {what} in {rows} of {self.stage}"

    def holds(self, change: StatusChange) -> bool:
        """Whether the row that stands for `change` is one of this cause's."""
        key = KEYS["checks" if self.stage == "validation" else "timings"]
        wanted = (change.op, change.backend or self.group.first["backend"], *change.case, change.reason)
        return any(tuple(row.get(name) for name in (*key, "reason")) == wanted for row in self.group.findings)

    @property
    def case(self) -> str:
        return case_in_words(self.group.first)

    @property
    def gist(self) -> str:
        return wording.gist(self.group, 200)

    @property
    def spread(self) -> str:
        return wording.spread(self.group) if self.stage == "validation" else ""

    @property
    def remedy(self) -> str:
        return self.group.first.get("remedy", "") if self.group.level != Level.REFUSAL else ""


@functools.lru_cache(maxsize=1)  # a report asks many times
def problems(run: Run) -> dict[Level, list[Problem]]:
    """The run's causes by level, the gravest first."""
    found: dict[Level, list[Problem]] = {level: [] for level in Level}
    stages = {"validation": run.checks, "timing": ranking.failures(run.timings)}
    stages["profiling"] = run.profiles[run.profiles["cause"].isin(OF_THE_OP)]  # `profiles` words the rest
    for stage, rows in stages.items():
        for group in by_cause(records(rows)):
            found[group.level].append(Problem(group, stage))
    return found


def failures(run: Run) -> list[Problem]:
    """The causes that fail the run. Under `strict`, warnings and refusals are among them."""
    return [problem for own in problems(run).values() for problem in own if problem.group.fails]


def causes(run: Run) -> pd.DataFrame:
    """A line for each cause, as a table to read."""
    lines = [
        (level.value, each.title, each.case, each.gist, each.remedy, each.group.first.get("reproduce", ""))
        for level, own in problems(run).items()
        for each in own
    ]
    return pd.DataFrame(lines, columns=["level", "what", "first at", "reason", "remedy", "reproduce"])


def case_in_words(row: dict[str, Any]) -> str:
    return ", ".join(row[name] for name in _CASE_COLUMNS if row.get(name) not in (None, "", "default"))


def first_of(pairs: Iterable[tuple[str, str]]) -> str:
    """Ops and backends, as "cpp of rope and 2 other backends"."""
    (op, backend), *others = dict.fromkeys(pairs)
    if not all(backend for _, backend in [(op, backend), *others]):  # some are failures of an op itself
        return listed([f"{name} of {op}" if name else op for op, name in [(op, backend), *others]], 1)
    return f"{backend} of {op}" + (f" and {plural(len(others), 'other backend')}" if others else "")


def unusable_gpu(run: Run) -> str:
    """Why torch could not use a card of the run's machine, and the remedy. Empty if there was none such."""
    return str(run.meta.get("unusable_gpu") or "")


def verdict(run: Run) -> str:
    """The run's headline."""
    return " ".join(filter(None, [result(run), gaps(run), unusable_gpu(run)]))


def gaps(run: Run) -> str:
    """The headline's sentences on what was not checked."""
    return coverage.gaps(records(run.checks))


def result(run: Run) -> str:
    if run.meta.get("kind") == "pr":
        return f"{comment.verdict(Outcome.load(run.path))}."
    parts = []
    found = problems(run)
    failed = [problem.group.first for own in found.values() for problem in own if problem.group.fails]
    blamed = [(row["op"], row["backend"]) for row in failed if row["cause"] not in OF_THE_OP]
    if blamed := blamed + [(each.op, each.backend) for each in profiles.failures(run)]:
        parts.append(f"Failed: {first_of(blamed)}.")
    of_ops = [row for row in failed if row["cause"] in OF_THE_OP]
    if clauses := [_blaming(words, rows) for words, rows in grouped(of_ops, blame).items()]:
        parts.append(f"Failed: {'; '.join(clauses)}.")
    if not run.complete:
        planned = sum(job["planned"] for job in run.meta["jobs"])
        lacking = f"{len(run.missing):,} of {plural(planned, 'row')} missing"
        unfinished = f"{plural(len(run.unfinished), 'job')} unfinished"
        parts.append(f"Incomplete: {lacking if len(run.missing) else unfinished}.")
    elif unchecked := [op for op in ranking.unchecked_ops(run.checks) if op not in {r["op"] for r in of_ops}]:
        parts.append(f"Nothing could be checked of {', '.join(unchecked)}.")
    parts = parts or ["Passed: no backend failed."]
    if lesser := [
        plural(len(found[level]), level) for level in (Level.WARNING, Level.REFUSAL) if found[level]
    ]:
        is_strict = any(row["level"] != Level.FAILURE for row in failed)
        parts.append(f"{' and '.join(lesser)}{', failing under strict' if is_strict else ''}.")
    return " ".join(parts)


def _blaming(words: str, rows: list[dict[str, Any]]) -> str:
    return words.format(listed(list(dict.fromkeys(row["op"] for row in rows)), 3))


def counts(run: Run) -> dict[str, dict[str, int]]:
    """For checks, timings and any profiles: rows planned, rows by outcome, and rows missing."""
    tables = {}
    for table in (name for name in ("checks", "timings", "profiles") if name in run.meta["tables"]):
        rows = getattr(run, table)
        planned = sum(job["planned"] for job in run.meta["jobs"] if job["table"] == table)
        words = results.tally(records(rows))
        words["crashed"] += words[REFERENCE_CRASHED]
        found = {word: words[word] for word in ("ok", *FAILURES, WARNED, REFUSED, "skipped")}
        tables[table] = {"planned": planned, **found, "missing": planned - len(rows)}
    return tables


def leaders(run: Run) -> dict[str, str]:
    """For each op with ranked timings, which backends are fastest in how many of its cases."""
    ranked = ranking.ranked(run.checks, run.timings, run.missing)
    found = {}
    for op, cases in ranking.winners(ranked).groupby("op", sort=False):
        if ranked.loc[ranked["op"] == op, "backend"].nunique() == 1:
            found[str(op)] = f"only {cases['backend'].iloc[0]} was ranked"
            continue
        wins = cases.loc[cases["tied_with"] == "", "backend"].value_counts()
        parts = [f"{backend} in {count:,}" for backend, count in wins.items()]
        parts += [f"no clear winner in {ties:,}"] if (ties := len(cases) - wins.sum()) else []
        found[str(op)] = f"{', '.join(parts)} of {plural(len(cases), 'case')}"
    return found


def skips(rows: pd.DataFrame) -> pd.DataFrame:
    """Why rows or parts of them never ran, and how many for each reason."""
    if "probe" in rows:
        skipped = pd.DataFrame(coverage.unchecked_rows(records(rows)), columns=rows.columns)
    else:
        skipped = rows[rows["status"] == "skipped"]
    return skipped.groupby(["op", "backend", "reason"], sort=False).size().reset_index(name="rows")


def fastest(ranked: pd.DataFrame) -> pd.DataFrame:
    """The winner of each case, as a table to read."""
    best = ranking.winners(ranked)
    return (
        timings_for_reading(best)
        .assign(**{"tied with": best["tied_with"]})
        .drop(columns=["status", "reason"])
    )


def timings_for_reading(timings: pd.DataFrame) -> pd.DataFrame:
    """Times and speed-ups with their intervals, as text. A disturbed speed-up is not shown."""
    spoilt, timings = has_disturbed_speedup(timings), without_disturbed_speedups(timings)
    rows = timings.to_dict("records")
    speedups = [_speedup(row, row.get("torch_baseline"), "torch_") for row in rows]
    return (
        timings[[*ranking.TIMED_CASE, "backend", "status"]]
        .drop(columns="device")
        .assign(
            **{
                "status": timings["status"].mask(timings["disturbed"], "disturbed"),
                "time, µs": [_interval(row["median_us"], row["low_us"], row["high_us"]) for row in rows],
                "speed-up": ["disturbed" if no else text for no, text in zip(spoilt, speedups, strict=True)],
                "against": timings.get("torch_baseline", ""),
                OVER_REFERENCE: [_speedup(row, ranking.REFERENCE) for row in rows],
                "flags": timings["flags"],
                "note": timings["note"],
                "reason": timings["reason"],
            }
        )
    )


def _speedup(row: dict[str, Any], baseline: str | None, prefix: str = "") -> str:
    if not baseline or row["backend"] == baseline:
        return ""
    interval = _interval(*(row[f"{prefix}speedup{end}"] for end in ("", "_low", "_high")))
    return f"{interval} {row[f'{prefix}verdict']}".strip()


def _interval(value: float, low: float, high: float) -> str:
    return "" if pd.isna(value) else f"{_figure(value)} [{_figure(low)}, {_figure(high)}]"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 999.5 else f"{value:#.3g}".rstrip(".")


def warnings(run: Run) -> list[str]:
    """The run's own notes, those of its checks, and timings that were recorded with a doubt."""
    flagged = run.timings[(run.timings["status"] == "ok") & (run.timings["flags"] != "")]
    doubts = [
        f"{plural(len(rows), 'timing')} flagged {flags}, of {first_of(ranking.backends_in(rows))}"
        + (f": {first_line(note)}" if (note := rows["note"].iloc[0]) else "")
        for flags, rows in flagged.groupby("flags", sort=False)
    ]
    if disturbed := run.timings["disturbed"].sum():
        doubts.append(
            f"A busy CPU disturbed {plural(disturbed, 'timing')}, left out of rankings and history."
        )
    noted = run.checks[run.checks["note"] != ""]
    placed = [
        f"{first_of(ranking.backends_in(rows))}: {note}"
        for note, rows in (noted.groupby("note", sort=False) if len(noted) else ())
    ]
    return [*run.meta["notes"], *placed, *doubts]


def resume_command(run: Run) -> str:
    return f"opbench run --resume {shlex.quote(str(run.path))}"


def in_words(run: Run, headline: str = "") -> list[str]:
    """The lines printed when a run ends: its verdict, a line for each cause, unfinished jobs and notes."""
    causes = [f"{problem.title}: {problem.gist}" for own in problems(run).values() for problem in own]
    causes += map(str, profiles.failures(run))
    unfinished = [f"{job}: {first_line(problem)}" for job, problem in run.unfinished.items()]
    lines = [
        headline or verdict(run),
        *(f"  {line}" for line in (*causes, *first_few(unfinished))),
        *warnings(run),
    ]
    lines = [printable(line) for line in lines]
    if not run.complete and "code" in run.meta:
        lines.append(f"To finish it: {resume_command(run)}")
    return lines


def first_line(text: str) -> str:
    return printable(text.partition("\n")[0].removesuffix(" The log ends:"), 200)


def machine_in_words(meta: dict[str, Any]) -> str:
    hardware = meta["hardware"]
    cpu = f"{hardware['cpu']}, {plural(hardware['cores'], 'core')}"
    if meta["device"] in ("cpu", "virtual"):
        return cpu if meta["device"] == "cpu" else f"the virtual GPU on {cpu}"
    return ", ".join(dict.fromkeys(hardware["gpus"]))


def devices(run: Run) -> list[str]:
    rows = pd.concat([table[["device_name", "device_id"]] for table in (run.checks, run.timings)])
    named = rows[rows["device_name"] != ""].drop_duplicates()
    return [f"{name} ({identifier})" for name, identifier in named.itertuples(index=False)]


def commit_in_words(meta: dict[str, Any]) -> str:
    if not meta.get("commit"):
        return "no git commit"
    return f"commit {meta['commit'][:10]}" + (" with uncommitted changes" if meta.get("dirty") else "")
