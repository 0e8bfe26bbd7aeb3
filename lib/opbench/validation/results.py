"""The result of a check, as text, as HTML and as figures."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from opbench.machine import cards
from opbench.statuses import FAILURES, Cause
from opbench.table import Table, element, notebook_html, png_url
from opbench.validation.coverage import never_launched, ops_checked_only_on_a_cpu_path, unchecked_ops
from opbench.validation.plan import CHECK_COLUMNS

if TYPE_CHECKING:  # rows can be made without pandas, which a GPU machine may lack
    import pandas as pd

    from opbench.plots.style import NotebookFigure

SHOWN_FAILURES = 6
_HEAT_MAP = '<img alt="where the wrong elements lie" src="{}">'


def frame_of(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(list(rows), columns=list(CHECK_COLUMNS)).astype(
        {"margin": float, "launches": "Int64"}
    )


class CheckReport:
    """What `opbench.check` returns. `frame` has a row for each backend, case and probe."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self._unusable_gpu = cards.unusable_gpu()

    @property
    def failures(self) -> pd.DataFrame:
        return self.frame[self.frame.status.isin(FAILURES)]

    @property
    def ok(self) -> bool:
        """Nothing failed, and for every op something ran. The reference and empty shapes count only alone."""
        return not self.frame.empty and self.failures.empty and not unchecked_ops(self.frame)

    def __bool__(self) -> bool:
        return self.ok

    def by_backend(self) -> pd.DataFrame:
        """For each op and backend: counts, the worst margin that passed, and what was skipped."""
        summary = []
        for (op, backend), rows in self.frame.groupby(["op", "backend"], sort=False):
            passed, skipped = rows[rows.status == "ok"], rows[rows.status == "skipped"]
            summary.append(
                {
                    "op": op,
                    "backend": backend,
                    "mode": "emulated" if (rows["mode"] == "emulated").any() else "native",
                    "ok": len(passed),
                    "failed": len(rows) - len(passed) - len(skipped),
                    "skipped": len(skipped),
                    "worst margin": passed.margin.max(),
                    "note": _about_skips(skipped, nothing_ran=len(skipped) == len(rows)),
                }
            )
        import pandas as pd

        return pd.DataFrame(summary)

    def summary(self) -> str:
        if self.frame.empty:
            return self._headline()
        parts = [self._headline(), *self._failure_texts(), self._table().text(), *self._notes()]
        return "\n\n".join("\n".join(line.rstrip() for line in part.splitlines()) for part in parts)

    def plot(self) -> NotebookFigure:
        """The backend-by-probe matrix."""
        from opbench.plots import checks

        return checks.matrix(self.frame)

    def heat_maps(self, limit: int = 4) -> list[NotebookFigure]:
        """Where the wrong elements lie, for the first few distinct failures whose tensors were saved."""
        from opbench.plots import checks

        figures: list[NotebookFigure] = []
        for row in (rows.iloc[0] for rows in self._distinct_failures()):
            if len(figures) < limit and isinstance(row.artifact, str) and Path(row.artifact).is_file():
                saved = torch.load(row.artifact, map_location="cpu", weights_only=True)
                if "error_map" in saved:
                    figures.append(checks.heat_map(saved["error_map"].numpy(), saved["error_map_shape"], row))
        return figures

    def _table(self) -> Table:
        frame = self.by_backend()
        frame["worst margin"] = frame["worst margin"].map("{:.2f}".format).replace("nan", "")
        return Table.of(frame, right=("ok", "failed", "skipped", "worst margin"))

    def _headline(self) -> str:
        warnings = " ".join(filter(None, [never_launched(self.frame), self._unusable_gpu]))
        return f"{self._result()}. {warnings}" if warnings else self._result()

    def _result(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.frame.status.value_counts().items())
        if not self.failures.empty:
            names = dict.fromkeys(f"{row.op}/{row.backend}" for row in self.failures.itertuples())
            return f"FAILED: {', '.join(names)} ({counts})"
        if not self.ok:
            ops = unchecked_ops(self.frame)
            where = " on the GPU" if ops and ops == ops_checked_only_on_a_cpu_path(self.frame) else ""
            return f"NOT CHECKED: nothing ran{where} for {', '.join(ops) or 'any op'} ({counts or 'no rows'})"
        return f"OK ({counts})"

    def _distinct_failures(self) -> list[pd.DataFrame]:
        """The failures of each kind in each backend. Every backend has a place before any has a second."""
        places: Counter[Any] = Counter()
        ranked = []
        for key, rows in self.failures.groupby(["op", "backend", "kind"], sort=False, dropna=False):
            places[key[:2]] += 1
            ranked.append((places[key[:2]], rows))
        return [rows for _, rows in sorted(ranked, key=lambda pair: pair[0])]

    def _failure_texts(self) -> list[str]:
        distinct = self._distinct_failures()
        texts = [_failure_text(rows) for rows in distinct[:SHOWN_FAILURES]]
        if len(distinct) > SHOWN_FAILURES:
            texts.append(f"... and {len(distinct) - SHOWN_FAILURES} more kinds of failure.")
        return texts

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
        tone = "bad" if not self.ok else "partial" if self._unusable_gpu else "good"
        parts = [element("p", self._headline(), f"headline {tone}")]
        if not self.frame.empty:
            parts.append(self._table().html())
            parts += [element("pre", text, "failure lines") for text in self._failure_texts()]
            parts += [_HEAT_MAP.format(png_url(figure.png(dpi=90))) for figure in self.heat_maps(limit=2)]
            parts += [element("p", text, "quiet lines") for text in self._notes()]
        return notebook_html(*parts)


def _about_skips(skipped: pd.DataFrame, *, nothing_ran: bool) -> str:
    """The whole reason where even the factory's own input did not run, else counts by cause."""
    telling = skipped if nothing_ran else skipped[skipped.probe == "base"]
    if not telling.empty:
        first = telling.iloc[0]
        return textwrap.shorten(
            first.reason if nothing_ran else f"base, {first['dtype']}: {first.reason}", 160
        )
    causes = Counter(skipped.cause).most_common(3)
    return ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in causes)


def _failure_text(rows: pd.DataFrame) -> str:
    """The first of several failures of one kind, and the pattern of the rest."""
    row = rows.iloc[0]
    case = " ".join(part for part in (row["dtype"], row["shape"], row.variant) if part != "default")
    probes, dtypes = (list(rows[column].unique()) for column in ("probe", "dtype"))
    if len(probes) > 4:
        probes = list(dict.fromkeys(probe.partition(".")[0] for probe in probes))
    details = {
        "where": row["where"],
        "like it": len(rows) > 1 and f"{len(rows) - 1} more, on {', '.join(probes)}, in {', '.join(dtypes)}",
        "shrunk to": row.shrunk_shape,
        "tensors": row.artifact,
        "reproduce": row.reproduce,
    }
    lines = [
        row.reason,
        *(f"{name}: {text}" for name, text in details.items() if isinstance(text, str) and text),
    ]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{row.op}/{row.backend} {row.status} on {row.probe}, {case}\n{body}"
