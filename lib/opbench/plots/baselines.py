"""What the speed-ups of timing rows are over, and which of them a busy CPU has spoilt."""

import math
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

REFERENCE = "pytorch"
PYTORCHS_OWN = (REFERENCE, "torch_native", "torch_compile")
TIMED_CASE = ["op", "dtype", "device", "shape", "variant", "direction", "clock"]
FEWER_THREADS = "fewer_threads"  # a flag


def has_disturbed_speedup(rows: "pd.DataFrame") -> "pd.Series":
    """True for a disturbed row, and for every row of a case in which one of PyTorch's own is disturbed."""
    is_baseline = rows["disturbed"] & rows["backend"].isin(PYTORCHS_OWN)
    return rows["disturbed"] | is_baseline.groupby([rows[name] for name in TIMED_CASE]).transform("any")


def without_disturbed_speedups(rows: "pd.DataFrame") -> "pd.DataFrame":
    """`rows`, with no speed-up, verdict or baseline where `has_disturbed_speedup`."""
    blanks: dict[str, object] = dict.fromkeys(rows.filter(like="speedup"), math.nan)
    blanks |= dict.fromkeys(rows.filter(["verdict", "torch_verdict", "torch_baseline"]), "")
    spoilt = has_disturbed_speedup(rows)
    return rows.assign(**{name: rows[name].mask(spoilt, blank) for name, blank in blanks.items()})


def on_fewer_threads(rows: "pd.DataFrame") -> "pd.Series":
    """True for a sound row that was timed on fewer threads than the default, since the CPU was busy."""
    return rows["flags"].str.contains(FEWER_THREADS)


def baselines_in_words(rows: "pd.DataFrame") -> str:
    """A sentence on which of PyTorch's own backends these `ok` rows were compared with, and which not."""
    rows = without_disturbed_speedups(rows)
    rows = rows[rows["torch_baseline"] != ""]
    if rows.empty:
        return ""
    compared: dict[tuple[str, ...], set[str]] = {}
    baselines = {}
    columns = ["backend", "torch_baseline", "speedup", *TIMED_CASE]
    for backend, baseline, speedup, *case in rows[columns].itertuples(index=False):
        # The reference is timed even where it gets no row.
        compared.setdefault(tuple(case), set()).update([backend, baseline], [REFERENCE] * (speedup > 0))
        baselines[tuple(case)] = baseline
    absent = {name: sum(name not in names for names in compared.values()) for name in PYTORCHS_OWN}
    present = [name for name in PYTORCHS_OWN if absent[name] < len(compared)]
    if len(present) == 1:
        first = f"Speed-ups are over {present[0]} alone."
    else:
        wins = [f"{name} in {count:,}" for name, count in Counter(baselines.values()).most_common()]
        first = f"Speed-ups are over the {'faster' if len(present) == 2 else 'fastest'} of {_listed(present)}"
        if len(wins) > 1:
            first += f": {_listed(wins)} of {len(compared):,} cases."
        else:
            first += f", which is {rows['torch_baseline'].iloc[0]}."
    gaps = [
        f"{name} in {count:,} of {len(compared):,} cases" if name in present else name
        for name, count in absent.items()
        if count
    ]
    return f"{first} Not compared: {', '.join(gaps)}." if gaps else first


def _listed(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"
