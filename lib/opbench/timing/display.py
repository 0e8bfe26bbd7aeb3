"""Timings as a table for a terminal or a notebook."""

import math
from typing import TYPE_CHECKING, Any

from opbench.errors import shorten
from opbench.plots.baselines import (
    REFERENCE,
    baselines_in_words,
    has_disturbed_speedup,
    without_disturbed_speedups,
)
from opbench.plots.units import format_bytes, format_number, format_us
from opbench.statuses import OF_THE_OP
from opbench.table import Table, element, notebook_html
from opbench.timing import baselines

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 200
_CONTEXT = ("op", "dtype", "device", "variant", "direction", "clock", "shape")
_RATES = ("gb_per_s", "ceiling_share")


def as_text(frame: "pd.DataFrame", warning: str = "") -> str:
    heading, table, remarks = _summary(frame)
    return "\n".join(filter(None, [warning, heading, table.text(), *remarks]))


def as_html(frame: "pd.DataFrame", warning: str = "") -> str:
    heading, table, remarks = _summary(frame)
    first = element("p", warning, "headline partial") if warning else ""
    items = "".join(element("li", remark) for remark in remarks)
    varying = sum(name in _CONTEXT for name in table.header)
    shown = table.html(grouped_by=varying if varying > 1 else 0)  # as columns, several would not fit a cell
    return notebook_html(first, element("p", heading, "headline"), shown, f"<ul>{items}</ul>")


def _summary(frame: "pd.DataFrame") -> tuple[str, Table, list[str]]:
    """What all rows share, a table, and remarks. Each case's fastest backend is first."""
    if frame.empty:
        return "No timings.", Table([], []), []
    varying = [name for name in _CONTEXT if frame[name].nunique() > 1]
    shared = [frame[name].iloc[0] for name in _CONTEXT if name not in varying]
    heading = ", ".join([*(value for value in shared if value != "default"), *frame["device_name"].unique()])
    timed = baselines.among(frame[frame["status"] == "ok"])
    timed = without_disturbed_speedups(timed).assign(spoilt=has_disturbed_speedup(timed))
    timed = timed.assign(case=timed.groupby(list(_CONTEXT), sort=False).ngroup())
    records = [
        {name: row[name] for name in varying} | _cells(row)
        for row in timed.sort_values(["case", "disturbed", "median_us"]).head(MOST_ROWS).to_dict("records")
    ]
    names = [name for name in (records[0] if records else ()) if any(record[name] for record in records)]
    if timed["torch_baseline"].isin(["", REFERENCE]).all():  # they would repeat the speed-up
        names = [name for name in names if name not in ("against", f"over {REFERENCE}")]
    table = Table(names, [[record[name] for name in names] for record in records])
    more = [f"and {len(timed) - MOST_ROWS} more rows in .frame"] if len(timed) > MOST_ROWS else []
    return heading, table, [*more, *filter(None, [baselines_in_words(timed)]), *_remarks(frame)]


def _cells(row: dict[Any, Any]) -> dict[str, str]:
    def cell(name: str, show: Any) -> str:
        is_known = row[name] is not None and math.isfinite(row[name])
        return show(row[name]) if is_known and not (row["disturbed"] and name in _RATES) else ""

    spread = max(row["high_us"] - row["median_us"], row["median_us"] - row["low_us"]) / row["median_us"]
    margin = (
        f"±{spread:.1%}" if spread < 0.5 else f"({format_us(row['low_us'])} to {format_us(row['high_us'])})"
    )
    low, high = row["torch_speedup_low"], row["torch_speedup_high"]
    bounds = f" ({low:.2f} to {high:.2f})" if row["torch_verdict"] else ""
    return {
        "backend": row["backend"],
        "time": f"{format_us(row['median_us'])} {'(disturbed)' if row['disturbed'] else margin}",
        "speed-up": cell("torch_speedup", lambda value: f"{value:.2f}x{bounds}"),
        "against": row["torch_baseline"],
        "verdict": "disturbed" if row["spoilt"] else row["torch_verdict"],
        f"over {REFERENCE}": cell("speedup", "{:.2f}x".format),
        "GB/s": cell("gb_per_s", format_number),
        "of ceiling": cell("ceiling_share", "{:.0%}".format),
        "peak memory": cell("peak_bytes", format_bytes),
        "first call": cell("first_call_us", format_us),
        "flags": row["flags"],
    }


def _remarks(frame: "pd.DataFrame") -> list[str]:
    """A line for each backend's failures, then for its skips, then for each flag."""
    untimed = frame[frame["status"] != "ok"].sort_values(
        "status", key=lambda s: s == "skipped", kind="stable"
    )
    untimed = untimed.assign(
        backend=untimed["backend"].mask(untimed["cause"].isin(OF_THE_OP), "the op itself")
    )
    flagged = frame[(frame["status"] == "ok") & (frame["flags"] != "")]
    return [
        *(
            _remark(rows, "status", "reason")
            for _, rows in untimed.groupby(["op", "backend", "status"], sort=False)
        ),
        *(_remark(rows, "flags", "note") for _, rows in flagged.groupby(["op", "flags"], sort=False)),
    ]


def _remark(rows: "pd.DataFrame", kind: str, text: str) -> str:
    first, backends = rows.iloc[0], ", ".join(rows["backend"].unique())
    where = f"{first['dtype']}, {first['shape']}" + (f", and {len(rows) - 1} more" if len(rows) > 1 else "")
    return (
        f"{first['op']}, {backends}: {first[kind]} ({where}): {shorten(' '.join(first[text].split()), 300)}"
    )
