"""summary.md: a short report of a run, in Markdown."""

import pandas as pd

from opbench.report import findings, savings
from opbench.report.figures import Plot
from opbench.report.recent_changes import RecentChanges
from opbench.store import Run
from opbench.table import Table
from opbench.text import first_few, markdown

_MOST_ITEMS = 20


def render(run: Run, plots: list[Plot], recent: RecentChanges) -> str:
    meta = run.meta
    where = f"{meta['started']}, {findings.machine_in_words(meta)}, {findings.commit_in_words(meta)}"
    blocks = [f"# {markdown(recent.verdict)}"]
    blocks += map(markdown, [where, *findings.warnings(run), *recent.warnings])
    if failed := findings.failures(run):
        blocks += ["## Failures", _items([_failure(failure) for failure in failed])]
    if run.unfinished:
        lines = [markdown(f"{job}: {findings.first_line(why)}") for job, why in run.unfinished.items()]
        blocks += ["## Unfinished jobs", _items(lines)]
    for title, lines in recent.sections().items():
        blocks += [f"## {title}", _items(list(map(markdown, lines)))]
    if saved := savings.of_run(run):
        blocks += ["## One pass of the model", markdown(saved.headline)]
        blocks += [_items([markdown(note) for note in saved.notes])] if saved.notes else []
        blocks += [Table.of(saved.for_reading()).markdown(), savings.EXPLANATION] if len(saved.frame) else []
        blocks += _images(plots, "pass", "One pass")
    blocks += [
        "## Backends",
        Table.of(findings.overview(run.checks, run.timings, run.missing)).markdown(),
        f"{markdown(findings.baselines(run))} A speed-up is the geometric mean and range of the cases timed. "
        "Only backends that passed are ranked.".lstrip(),
        Table.of(pd.DataFrame(findings.counts(run)).T.reset_index(names="rows")).markdown(),
        *_images(plots, "speedup", "{}: speed-up"),
    ]
    return "\n\n".join(blocks) + "\n"


def _images(plots: list[Plot], name: str, alt: str) -> list[str]:
    return [
        f"![{alt.format(markdown(p.op))}](plots/{p.file.name})" for p in plots if p.file and p.name == name
    ]


def _failure(failure: findings.Failure) -> str:
    first = failure.examples[0]
    example = f"{first['case']}: {findings.first_line(first['reason'])}"
    return f"**{markdown(failure.title)}.** {markdown(example)}"


def _items(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in first_few(lines, _MOST_ITEMS, ", in report.html"))
