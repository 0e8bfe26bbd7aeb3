"""Where a plain call of an op does not get the fastest correct backend."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from opbench.changes.unpaired import THRESHOLD
from opbench.report.findings import case_in_words
from opbench.store import Run, ranking
from opbench.store.series import tuples
from opbench.text import plural


@dataclass(frozen=True)
class Miss:
    """The cases of an op in which dispatch picks one backend over a better one."""

    op: str
    picked: str
    better: str  # empty when no other backend passed
    count: int  # of cases
    gain: float  # in the worst case; infinite when the backend picked has failed
    case: str

    @property
    def is_unsound(self) -> bool:
        return math.isinf(self.gain)

    @property
    def title(self) -> str:
        if self.is_unsound:
            return f"{self.op} picks {self.picked}, which failed" + (
                self.better and f"; {self.better} passed"
            )
        return f"{self.op} picks {self.picked}; {self.better} is {self.gain:.2f}\u00d7 as fast"

    @property
    def detail(self) -> str:
        return self.case + (f", and {plural(self.count - 1, 'other case')}" if self.count > 1 else "")


@dataclass(frozen=True)
class Choices:
    misses: list[Miss]  # worst first
    judged: int  # cases
    unknown: int  # timed cases where the choice was not recorded, or that backend was not ranked


def choices(run: Run) -> Choices:
    """Compare dispatch's picks with the ranking. A rival must be 5% faster, surely so, and not suspect."""
    ranked = defaultdict(list)
    for row in ranking.ranked(run.checks, run.timings, run.missing).to_dict("records"):
        ranked[tuple(row[name] for name in ranking.TIMED_CASE)].append(row)
    failed = {
        pair
        for rows in (run.checks, run.timings)
        for pair in tuples(ranking.failures(rows)[["op", "backend"]])
    }
    picks = {
        key[:-1]: key[-1]
        for key in tuples(run.timings.reindex(columns=[*ranking.TIMED_CASE, "dispatched"], fill_value=""))
        if key[-1]
    }
    found, tally = defaultdict(list), Counter[str]()
    for case in dict.fromkeys([*picks, *ranked]):
        op, picked = case[0], picks.get(case, "")
        words = case_in_words(dict(zip(ranking.TIMED_CASE, case, strict=True)))
        rivals = [row for row in ranked[case] if row["backend"] != picked and not row["suspect"]]
        best = min(rivals, key=lambda row: row["median_us"], default=None)
        own = next((row for row in ranked[case] if row["backend"] == picked), None)
        tally["judged" if own or (op, picked) in failed else "unknown"] += 1
        if (op, picked) in failed:
            found[op, picked, ""].append((math.inf, words, best["backend"] if best else ""))
        elif own and best and own["low_us"] > best["high_us"]:
            gain = own["median_us"] / best["median_us"]
            if gain >= 1 + THRESHOLD:
                found[op, picked, best["backend"]].append((gain, words, best["backend"]))
    misses = []
    for (op, picked, _), cases in found.items():
        gain, words, better = max(cases, key=lambda each: each[0])
        misses.append(Miss(op, picked, better, len(cases), gain, words))
    return Choices(sorted(misses, key=lambda miss: -miss.gain), tally["judged"], tally["unknown"])
