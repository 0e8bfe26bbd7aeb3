"""The result of a check, as text, as HTML and as figures."""

import base64
import html
import io
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from opbench.dispatch import REFERENCE
from opbench.harness.cases import FAILURES
from opbench.validation.plan import CHECK_COLUMNS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_FAILURES = 6


def frame_of(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(CHECK_COLUMNS)).astype({"margin": float})


class CheckReport:
    """`frame` has a row for each backend, case and probe."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    @property
    def failures(self) -> pd.DataFrame:
        return self.frame[self.frame.status.isin(FAILURES)]

    @property
    def ok(self) -> bool:
        """Nothing failed, and for every op something ran: the reference counts only if it is alone."""
        return not self.frame.empty and self.failures.empty and not self._unchecked_ops()

    def __bool__(self) -> bool:
        return self.ok

    def _unchecked_ops(self) -> list[str]:
        unchecked = []
        for op, rows in self.frame.groupby("op", sort=False):
            others = rows[rows.backend != REFERENCE]
            if ((rows if others.empty else others).status == "skipped").all():
                unchecked.append(str(op))
        return unchecked

    def by_backend(self) -> pd.DataFrame:
        """For each op and backend: counts, the worst margin that passed, and why if it never ran."""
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
                    "note": textwrap.shorten(rows.reason.iloc[0], 160) if len(skipped) == len(rows) else "",
                }
            )
        return pd.DataFrame(summary)

    def summary(self) -> str:
        if self.frame.empty:
            return self._headline()
        table = self.by_backend().to_string(index=False, na_rep="", float_format="{:.2f}".format)
        parts = [self._headline(), *self._failure_texts(), table, *self._notes()]
        return "\n\n".join("\n".join(line.rstrip() for line in part.splitlines()) for part in parts)

    def plot(self) -> "Figure":
        """The backend-by-probe matrix."""
        from opbench.plots import checks

        return checks.matrix(self.frame)

    def heat_maps(self, limit: int = 4) -> "list[Figure]":
        """Where the wrong elements lie, for the first few distinct failures whose tensors were saved."""
        from opbench.plots import checks

        figures: list[Figure] = []
        for row, _ in self._distinct_failures():
            if len(figures) < limit and isinstance(row.artifact, str) and Path(row.artifact).is_file():
                saved = torch.load(row.artifact, map_location="cpu", weights_only=True)
                if "error_map" in saved:
                    figures.append(checks.heat_map(saved["error_map"].numpy(), saved["error_map_shape"], row))
        return figures

    def _headline(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.frame.status.value_counts().items())
        if not self.failures.empty:
            names = dict.fromkeys(f"{row.op}/{row.backend}" for row in self.failures.itertuples())
            return f"FAILED: {', '.join(names)} ({counts})"
        if not self.ok:
            ops = ", ".join(self._unchecked_ops()) or "any op"
            return f"NOT CHECKED: nothing ran for {ops} ({counts or 'no rows'})"
        return f"OK ({counts})"

    def _distinct_failures(self) -> list[tuple[Any, int]]:
        """The first failure of each kind in each backend, and how many there are like it."""
        groups = self.failures.groupby(["op", "backend", "kind"], sort=False, dropna=False)
        firsts = [(rows.iloc[0], len(rows), key[:2]) for key, rows in groups]
        # Every failing backend gets a place before any gets a second.
        rank = [sum(other[2] == first[2] for other in firsts[:i]) for i, first in enumerate(firsts)]
        return [first[:2] for _, first in sorted(zip(rank, firsts, strict=True), key=lambda pair: pair[0])]

    def _failure_texts(self) -> list[str]:
        texts = []
        distinct = self._distinct_failures()
        for row, count in distinct[:SHOWN_FAILURES]:
            case = " ".join(part for part in (row["dtype"], row["shape"], row.variant) if part != "default")
            more = f" (and {count - 1} more like it)" if count > 1 else ""
            details = {"where": row["where"], "shrunk to": row.shrunk_shape, "tensors": row.artifact}
            lines = [
                row.reason,
                *(f"{name}: {value}" for name, value in details.items() if value),
                row.reproduce,
            ]
            body = textwrap.indent("\n".join(line for line in lines if isinstance(line, str)), "    ")
            texts.append(f"{row.op}/{row.backend} {row.status} on {row.probe}, {case}{more}\n{body}")
        if len(distinct) > SHOWN_FAILURES:
            texts.append(f"... and {len(distinct) - SHOWN_FAILURES} more kinds of failure.")
        return texts

    def _notes(self) -> list[str]:
        notes: dict[str, None] = {}
        for row in (
            self.frame[["op", "backend", "oracle", "rule", "deviation"]]
            .drop_duplicates()
            .fillna("")
            .itertuples()
        ):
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
        parts = [f"<p><b>{html.escape(self._headline())}</b></p>"]
        if not self.frame.empty:
            parts.append(self.by_backend().to_html(index=False, na_rep="", float_format="{:.2f}".format))
            parts += [
                f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
                for text in self._failure_texts() + self._notes()
            ]
            parts += map(_image, self.heat_maps(limit=2))
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _image(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="where the wrong elements lie" src="data:image/png;base64,{data}">'
