"""The result of a check, as text, as HTML and as figures."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from opbench.dispatch import REFERENCE
from opbench.machine import cards
from opbench.plots.files import File, saved
from opbench.statuses import FAILURES, OF_THE_OP, Cause, Level, outcome
from opbench.table import Table, element, notebook_html, png_url
from opbench.validation import coverage, wording
from opbench.validation.grouping import (
    CauseGroup,
    Row,
    blame,
    by_cause,
    findings_in,
    grouped,
    is_skip,
    level_of,
    records,
)
from opbench.validation.plan import CHECK_COLUMNS, PROPERTIES

if TYPE_CHECKING:  # rows can be made without pandas, which a GPU machine may lack
    import pandas as pd

    from opbench.plots.style import NotebookFigure

_HEAT_MAP = '<img alt="where the wrong elements lie" src="{}">'


def frame_of(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(list(rows), columns=list(CHECK_COLUMNS)).astype(
        {"margin": float, "launches": "Int64"}
    )


def properties(rows: list[Row]) -> dict[str, str]:
    """For the rows of one backend: whether each of PROPERTIES holds. "yes", "no", or "" if not known."""
    seen = {
        name: {row.get("holds") for row in rows if row["probe"] == probe}
        for name, probe in PROPERTIES.items()
    }
    return {name: "no" if "no" in words else "yes" if "yes" in words else "" for name, words in seen.items()}


def tally(rows: list[Row]) -> Counter[str]:
    """The number of rows with each `outcome`."""
    return Counter(outcome(row["status"], level_of(row), row["cause"]) for row in rows)


class CheckReport:
    """What `opbench.check` returns. `frame` has a row for each backend, case and probe."""

    def __init__(self, frame: pd.DataFrame) -> None:
        newer = {name: "" for name, kind in CHECK_COLUMNS.items() if kind is str and name not in frame}
        self.frame = frame.assign(**newer) if newer else frame  # it may come from an earlier release
        self._unusable_gpu = cards.unusable_gpu()

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that fail the check. Under `strict`, warnings and refusals are among them."""
        return self.frame[self.frame.status.isin(FAILURES)]

    @property
    def warnings(self) -> pd.DataFrame:
        """A row for each warning. One from a row's `also` has its own cause, reason and remedy."""
        findings = (finding for row in self._rows() for finding in findings_in(row))
        return self._like_frame([finding for finding in findings if finding["level"] == Level.WARNING])

    @property
    def unchecked(self) -> pd.DataFrame:
        """What never ran, with its `cause` and `reason`: skips, refusals, and parts of probes."""
        return self._like_frame(coverage.unchecked_rows(self._rows()))

    @property
    def ok(self) -> bool:
        """Nothing failed, every given shape ran, and something passed for every op.

        An op's reference and its empty shapes do not count as something.
        """
        rows = self._rows()
        if not rows or any(map(_fails, rows)):
            return False
        return not (coverage.unchecked_ops(rows) or coverage.unchecked_shapes(rows))

    def __bool__(self) -> bool:
        return self.ok

    def by_backend(self) -> pd.DataFrame:
        """For each op and backend: counts of rows, the worst margin (1 fails), properties, and skips."""
        import pandas as pd

        backends = grouped(self._rows(), itemgetter("op", "backend"))
        return pd.DataFrame(map(_about_backend, backends.values()))

    def summary(self) -> str:
        """The text that the report prints: the verdict, and each cause once."""
        if self.frame.empty:
            return self.headline()
        texts = [text for _, text in self._texts()]
        parts = [self.headline(), *texts, self._table().text(), *self._notes()]
        return "\n\n".join("\n".join(line.rstrip() for line in part.splitlines()) for part in parts)

    def plot(self, *, save: File | None = None) -> NotebookFigure:
        """The backend-by-probe matrix. `save` also writes it to this .png, .svg or .pdf file."""
        from opbench.plots import checks

        return saved(checks.matrix(self.frame), save)

    def heat_maps(self, limit: int = 4) -> list[NotebookFigure]:
        """Where the wrong elements lie, for the first few distinct failures whose tensors were saved."""
        from opbench.plots import checks

        figures: list[NotebookFigure] = []
        for row in (group.first for group in self._groups() if group.fails):
            if len(figures) < limit and isinstance(row["artifact"], str) and Path(row["artifact"]).is_file():
                tensors = torch.load(row["artifact"], map_location="cpu", weights_only=True)
                if "error_map" in tensors:
                    figures.append(
                        checks.heat_map(tensors["error_map"].numpy(), tensors["error_map_shape"], row)
                    )
        return figures

    def _rows(self) -> list[Row]:
        return records(self.frame)

    def _groups(self) -> list[CauseGroup]:
        return by_cause(self._rows())

    def _like_frame(self, rows: list[Row]) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(rows, columns=self.frame.columns).astype(self.frame.dtypes.to_dict())

    def _table(self) -> Table:
        frame = self.by_backend()
        frame["worst margin"] = frame["worst margin"].map(_margin_in_words)
        idle = [name for name in ("warned", "refused", *PROPERTIES) if not frame[name].astype(bool).any()]
        return Table.of(
            frame.drop(columns=idle), ("ok", "failed", "warned", "refused", "skipped", "worst margin")
        )

    def headline(self) -> str:
        """The verdict, and what was not checked."""
        result, gaps = self._verdict()
        more = " ".join(filter(None, [gaps, self._unusable_gpu]))
        return f"{result}. {more}" if more else result

    def _verdict(self) -> tuple[str, str]:
        rows = self._rows()
        counts = ", ".join(f"{count} {word}" for word, count in tally(rows).most_common())
        if failing := [group for group in self._groups() if group.fails]:
            names = list(dict.fromkeys(_culprit(group.first) for group in failing))
            is_strict = all(group.level != Level.FAILURE for group in failing)
            because = ", only because the check is strict" * is_strict
            return f"FAILED: {', '.join(names)} ({counts}){because}", coverage.gaps(rows)
        if not self.ok:
            what, why = coverage.why_not_passed(rows)
            return f"NOT CHECKED: {what} ({counts or 'no rows'})", why
        return f"OK ({counts})", coverage.gaps(rows)

    def _texts(self) -> list[tuple[Level, str]]:
        """A paragraph for each failure, one for the warnings and one for the refusals."""
        groups = self._groups()
        texts = list(zip((group.level for group in groups), wording.texts(groups), strict=True))
        paragraphs = [pair for pair in texts if pair[0] == Level.FAILURE]
        for level in (Level.WARNING, Level.REFUSAL):
            if own := [text for each, text in texts if each == level]:
                paragraphs.append((level, "\n".join(own)))
        return paragraphs

    def _notes(self) -> list[str]:
        unbuilt = self.frame[(self.frame.status == "skipped") & (self.frame.cause == Cause.BROKEN_SOURCE)]
        notes = {f"{row.op}/{row.backend} is {row.reason}": None for row in unbuilt.itertuples()}
        noted = self.frame[self.frame.note != ""] if "note" in self.frame else self.frame[:0]
        notes |= {f"{row.op}/{row.backend} is {row.note}": None for row in noted.itertuples()}
        judged_by = self.frame[["op", "backend", "oracle", "rule", "deviation"]].drop_duplicates()
        for row in judged_by.fillna("").itertuples():
            if row.oracle:
                notes |= {f"{row.op}: the oracle is {name}": None for name in str(row.oracle).split("; ")}
            if row.rule not in ("", "default"):
                notes[f"{row.op}: judged by its own rule, {row.rule}"] = None
            if row.deviation:
                notes[f"{row.op}/{row.backend}: declares a deviation: {row.deviation}"] = None
        return ["\n".join(notes)] if notes else []

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        has_doubts = self._unusable_gpu or coverage.gaps(self._rows()) or len(self.warnings)
        tone = "bad" if not self.ok else "partial" if has_doubts else "good"
        parts = [element("p", self.headline(), f"headline {tone}")]
        if not self.frame.empty:
            parts.append(self._table().html())
            parts += [element("pre", text, f"{level} lines") for level, text in self._texts()]
            parts += [_HEAT_MAP.format(png_url(figure.png(dpi=90))) for figure in self.heat_maps(limit=2)]
            parts += [element("p", text, "quiet lines") for text in self._notes()]
        return notebook_html(*parts)


def _fails(row: Row) -> bool:
    return row["status"] in FAILURES


def _about_backend(rows: list[Row]) -> Row:
    """A line of `by_backend`. Where the reference crashed, any other backend counts as skipped."""

    def is_excused(row: Row) -> bool:
        return row["cause"] in OF_THE_OP and row["backend"] != REFERENCE

    levels = Counter(level for row in rows for level in {finding["level"] for finding in findings_in(row)})
    passed = [row for row in rows if row["status"] == "ok"]
    failed = [row for row in rows if _fails(row) and not is_excused(row)]
    skipped = [row for row in rows if is_skip(row) or is_excused(row)]
    return {
        "op": rows[0]["op"],
        "backend": rows[0]["backend"],
        "mode": "emulated" if any(row["mode"] == "emulated" for row in rows) else "native",
        "ok": len(passed),
        "failed": len(failed),
        "warned": levels[Level.WARNING],
        "refused": levels[Level.REFUSAL],
        "skipped": len(skipped),
        "worst margin": _worst_margin(passed, failed),
        **properties(rows),
        "note": _about_skips(skipped, nothing_ran=len(skipped) == len(rows)),
    }


def _worst_margin(passed: list[Row], failed: list[Row]) -> float:
    """Never 1 or less for a backend that failed. NaN if its failures, such as crashes, have no margin."""
    margins = [row["margin"] for row in failed or passed if row["margin"] is not None]
    return max((margin for margin in margins if margin > 1 or not failed), default=math.nan)


def _margin_in_words(margin: float) -> str:
    return "" if math.isnan(margin) else f"{margin:.2f}" if margin < 1000 else f"{margin:.1e}"


def _about_skips(skipped: list[Row], *, nothing_ran: bool) -> str:
    """The whole reason where even the factory's own input did not run, else counts by cause."""
    if nothing_ran:
        return textwrap.shorten(skipped[0]["reason"], 160)
    if base := next((row for row in skipped if row["probe"] == "base"), None):
        return textwrap.shorten(f"base, {base['dtype']}: {base['reason']}", 160)
    causes = Counter(row["cause"] for row in skipped).most_common(3)
    return ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in causes)


def _culprit(finding: Row) -> str:
    if finding["cause"] in OF_THE_OP:
        return blame(finding).format(finding["op"])
    return f"{finding['op']}/{finding['backend']}"
