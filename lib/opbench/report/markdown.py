"""summary.md: the run in a screenful."""

import re

import pandas as pd

from opbench.report import findings
from opbench.report.figures import Plot
from opbench.store import Run

_MOST_ITEMS = 20


def render(run: Run, plots: list[Plot]) -> str:
    meta = run.meta
    where = f"{meta['started']}, {findings.machine_in_words(meta)}, {findings.commit_in_words(meta)}"
    blocks = [f"# {text(findings.verdict(run))}", text(where), *map(text, findings.warnings(run))]
    if failed := findings.failures(run):
        blocks += ["## Failures", _items([_failure(failure) for failure in failed])]
    if run.unfinished:
        lines = [f"{text(job)}: {text(findings.first_line(why))}" for job, why in run.unfinished.items()]
        blocks += ["## Unfinished jobs", _items(lines)]
    blocks += [
        "## Backends",
        table(findings.overview(run.checks, run.timings, run.missing)),
        "Speed-ups are over `pytorch`: the geometric mean and range of the cases timed. "
        "Only backends that passed are ranked.",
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


def table(frame: pd.DataFrame) -> str:
    header, *body = ([text(cell) for cell in row] for row in (frame.columns, *frame.itertuples(index=False)))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))


def text(value: object) -> str:
    """One line that Markdown shows as it is: no markup, HTML, mathematics or mention."""
    line = "".join(c if c.isprintable() else " " for c in str(value))
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
