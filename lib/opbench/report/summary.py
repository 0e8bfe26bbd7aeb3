"""summary.md: the run in a screenful."""

import pandas as pd

from opbench.report import findings, savings
from opbench.report.figures import Plot
from opbench.report.markdown import table, text
from opbench.report.recent_changes import News
from opbench.store import Run

_MOST_ITEMS = 20


def render(run: Run, plots: list[Plot], news: News) -> str:
    meta = run.meta
    where = f"{meta['started']}, {findings.machine_in_words(meta)}, {findings.commit_in_words(meta)}"
    blocks = [f"# {text(news.verdict)}", text(where), *map(text, [*findings.warnings(run), *news.warnings])]
    if failed := findings.failures(run):
        blocks += ["## Failures", _items([_failure(failure) for failure in failed])]
    if run.unfinished:
        lines = [f"{text(job)}: {text(findings.first_line(why))}" for job, why in run.unfinished.items()]
        blocks += ["## Unfinished jobs", _items(lines)]
    for title, lines in news.sections().items():
        blocks += [f"## {title}", _items([text(line) for line in lines])]
    if saved := savings.of_run(run):
        blocks += ["## One pass of the model", text(saved.headline)]
        blocks += [_items([text(note) for note in saved.notes])] if saved.notes else []
        blocks += [table(saved.for_reading()), savings.EXPLANATION] if len(saved.frame) else []
        blocks += [f"![One pass](plots/{p.file.name})" for p in plots if p.file and p.table == "pass"]
    blocks += [
        "## Backends",
        table(findings.overview(run.checks, run.timings, run.missing)),
        f"{text(findings.baselines(run))} A speed-up is the geometric mean and range of the cases timed. "
        "Only backends that passed are ranked.".lstrip(),
        table(pd.DataFrame(findings.counts(run)).T.reset_index(names="rows")),
        *(f"![{text(p.op)}: speed-up](plots/{p.file.name})" for p in plots if p.file and p.name == "speedup"),
    ]
    return "\n\n".join(blocks) + "\n"


def _failure(failure: findings.Failure) -> str:
    first = failure.examples[0]
    return f"**{text(failure.title)}.** {text(first['case'])}: {text(findings.first_line(first['reason']))}"


def _items(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MOST_ITEMS} more, in report.html"] if len(lines) > _MOST_ITEMS else []
    return "\n".join(f"- {line}" for line in (*lines[:_MOST_ITEMS], *rest))
