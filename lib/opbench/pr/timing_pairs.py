"""Time every row once on both sides, then the suspects again in fresh workers until each is settled."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from opbench import timing
from opbench.changes import paired
from opbench.pr.sides import case_at_base
from opbench.report.pr.outcome import Change
from opbench.store.journal import Row, key_of
from opbench.targets.target import Target
from opbench.timing import TIMING_KEY, PlannedTiming, TimingOptions, rows
from opbench.timing.duel import BASE, HEAD, Match, Result, run_duels

_CONFIRMING_SHARE = 0.5  # of a row's first budget: more pairs are worth more than longer ones


@dataclass
class Series:
    """One row's results, one for each pair of workers."""

    match: Match
    skip: str = ""
    results: list[Result] = field(default_factory=list)

    def row(self, side: str) -> Row | None:
        """The first pair's, unless a later pair found it failing."""
        if self.skip:
            return rows.failure("skipped", self.skip) if side == HEAD else None
        found = [result.rows[side] for result in self.results if side in result.rows]
        return next((row for row in found if row["status"] != "ok"), found[0] if found else None)

    @property
    def is_compared(self) -> bool:
        return bool(self.results) and all(result.ratio for result in self.results)


class Races:
    def __init__(self, threshold: float, say: Callable[[str], None]) -> None:
        self.threshold, self.say = threshold, say
        self.series: dict[tuple[str, ...], Series] = {}
        self._ops: dict[str, tuple[dict[str, Target], TimingOptions]] = {}

    def screen(
        self, head: Target, base: Target | None, options: TimingOptions, barred: Collection[str]
    ) -> None:
        """One pair of workers on all of an op's rows, but for those of `barred` backends."""
        own = []
        for item in timing.plan_timings(head, options):
            skip = item.skip or ("it failed validation" if item.backend in barred else "")
            own.append(self.series.setdefault(_key(item), Series(_match(item, head, base), skip)))
        if not (wanted := [series for series in own if not series.skip]):
            return
        # As in `bench`, a case's budget is shared by its backends.
        backends = len({series.match[HEAD].backend for series in wanted})
        targets = {HEAD: head} | ({BASE: base} if base else {})
        self._ops[head.name] = targets, replace(options, budget=options.budget / backends)
        self.say(f"Timing {head.name}, rows: {len(wanted)}")
        self._run(head.name, wanted, first=True)

    def confirm(self) -> None:
        for pair in range(1, paired.LOOKS[-1] + 1):
            compared = self._compared()
            suspects = [series for series in compared if not self._judge(series, len(compared)).is_final]
            ops = Counter(series.match[HEAD].case.op for series in suspects)
            if suspects:
                self.say(f"Measuring again in fresh workers, pair {pair}, rows: {len(suspects)}")
            for op in ops:
                self._run(
                    op, [series for series in suspects if series.match[HEAD].case.op == op], first=False
                )

    def changes(self) -> list[Change]:
        compared = self._compared()
        return [self._change(series, self._judge(series, len(compared))) for series in compared]

    def _compared(self) -> list[Series]:
        return [series for series in self.series.values() if series.is_compared]

    def _run(self, op: str, wanted: list[Series], *, first: bool) -> None:
        targets, options = self._ops[op]
        options = options if first else replace(options, budget=_CONFIRMING_SHARE * options.budget)
        matches = [series.match for series in wanted]
        with contextlib.closing(run_duels(targets, matches, options, first=first)) as results:
            for result in results:
                self.series[_key(result.match[HEAD])].results.append(result)

    def _judge(self, series: Series, compared: int) -> paired.Judgement:
        return paired.judge([r.ratio for r in series.results if r.ratio], compared, self.threshold)

    def _change(self, series: Series, judgement: paired.Judgement) -> Change:
        before = statistics.geometric_mean(result.rows[BASE]["median_us"] for result in series.results)
        flags = {flag for r in series.results for row in r.rows.values() for flag in row["flags"].split()}
        return Change(
            **series.match[HEAD].key(),
            verdict=judgement.verdict,
            base_us=before,
            head_us=before * judgement.ratio.value,  # its own median would hold the drift that pairs cancel
            ratio=judgement.ratio.value,
            low=judgement.ratio.low,
            high=judgement.ratio.high,
            pair_ratios=[result.ratio.value for result in series.results if result.ratio],
            flags=" ".join(sorted(flags)),
        )


def _match(item: PlannedTiming, head: Target, base: Target | None) -> Match:
    backend = base and base.backends.get(item.backend)
    case = base and case_at_base(item.case, head, base)
    if not (backend and case) or (backend.devices and case.device.partition(":")[0] not in backend.devices):
        return {HEAD: item}
    return {BASE: replace(item, case=case), HEAD: item}


def _key(item: PlannedTiming) -> tuple[str, ...]:
    return key_of(item.key(), TIMING_KEY)
