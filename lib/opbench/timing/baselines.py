"""The `torch_*` columns: each backend's speed-up over the fastest of PyTorch's own in the same case."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from opbench.plots.baselines import PYTORCHS_OWN, REFERENCE, TIMED_CASE
from opbench.timing import statistics
from opbench.timing.rows import Row, against_baseline

if TYPE_CHECKING:
    import pandas as pd

_COMPARISON = ("speedup", "speedup_low", "speedup_high", "verdict")
_NO_BASELINE: Row = {
    "torch_baseline": "",
    "torch_speedup": math.nan,
    "torch_speedup_low": math.nan,
    "torch_speedup_high": math.nan,
    "torch_verdict": "",
}


def of_case(case: Mapping[str, Row], margin: float) -> dict[str, Row]:
    """These columns, by backend, for rows that were timed together on one clock."""
    best = _fastest(case)
    return {name: _over(best, name, case, margin, paired=True) if best else {} for name in case}


def among(frame: "pd.DataFrame") -> "pd.DataFrame":
    """`frame`, with each `ok` row set against the fastest of PyTorch's own that is `ok` in it.

    A row keeps its columns where they already say that. They do not in a run that is older than they are,
    after its baseline was barred from the ranking, or where a crash parted the two backends.
    """
    rows = [_NO_BASELINE | row for row in frame.to_dict("records")]
    cases: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        if row["status"] == "ok" and not row.get("disturbed"):
            cases.setdefault(tuple(row[name] for name in TIMED_CASE), {})[row["backend"]] = row
    for case in cases.values():
        best = _fastest(case)
        margin = next((row["margin"] for row in case.values() if row["margin"] >= 0), statistics.MARGIN)
        for name, row in case.items():
            if not best:
                row |= _NO_BASELINE
            elif row["torch_baseline"] != best:
                row |= _NO_BASELINE | _over(best, name, case, margin, _are_paired(case, name, best))
    columns = {
        name: np.array([row[name] for row in rows], dtype=float if isinstance(none, float) else object)
        for name, none in _NO_BASELINE.items()
    }
    return frame.assign(**columns)


def _fastest(case: Mapping[str, Row]) -> str:
    """The fastest of PyTorch's own: by paired speed-ups over the reference, or else by medians."""
    speedups = {name: row["speedup"] for name, row in case.items() if row.get("speedup", 0) > 0}
    if speedups:
        speedups[REFERENCE] = 1.0
        return max((name for name in PYTORCHS_OWN if name in speedups), key=speedups.__getitem__)
    timed = [name for name in PYTORCHS_OWN if name in case]
    return min(timed, key=lambda name: case[name]["median_us"], default="")


def _over(best: str, name: str, case: Mapping[str, Row], margin: float, paired: bool) -> Row:
    row = case[name]
    if best == REFERENCE:
        found = row
    elif paired or name == best:
        found = against_baseline(row["samples_us"], case[best]["samples_us"], margin)
    else:
        found = _through_the_reference(row, case[best], margin)
    if not found.get("speedup", 0) > 0:
        return {}
    return {"torch_baseline": best} | {f"torch_{key}": found[key] for key in _COMPARISON if key in found}


def _are_paired(case: Mapping[str, Row], *names: str) -> bool:
    """Whether their samples are of the same rounds: then the reference's give back each one's speed-up."""
    if REFERENCE not in case or any(name not in case for name in names):
        return False
    reference = np.asarray(case[REFERENCE]["samples_us"])
    return all(
        len(samples := case[name]["samples_us"]) == len(reference) > 0
        and math.isclose(np.exp(np.median(np.log(reference / samples))), case[name]["speedup"])
        for name in names
    )


def _through_the_reference(row: Row, best: Row, margin: float) -> Row:
    """The quotient of two speed-ups over the reference, between the extremes of their intervals."""
    if not (row["speedup"] > 0 and best["speedup"] > 0):
        return {}
    speedup = statistics.Estimate(
        row["speedup"] / best["speedup"],
        row["speedup_low"] / best["speedup_high"],
        row["speedup_high"] / best["speedup_low"] if best["speedup_low"] else math.inf,
    )
    return dict(zip(_COMPARISON, (*speedup, statistics.verdict(speedup.inverse(), margin)), strict=True))
