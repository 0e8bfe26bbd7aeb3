"""Whether a time has changed, on made-up pairs of workers."""

import numpy as np
import pytest

from opbench.changes.paired import LOOKS, judge
from opbench.timing.statistics import Estimate


def settle(random, truth, luck, rows):
    """Each pair has its own luck, which its own narrow interval does not show."""
    ratios = []
    while not ratios or not (judgement := judge(ratios, rows, 0.05)).is_final:
        value = truth * np.exp(random.normal(0, luck))
        ratios.append(Estimate(value, value * 0.995, value * 1.005))
    assert len(ratios) <= 1 + LOOKS[-1]
    return judgement, len(ratios)


@pytest.mark.parametrize("rows", [5, 50])
def test_false_alarms_do_not_grow_with_the_rows(rows):
    random = np.random.default_rng(0)
    runs = [{settle(random, 1, 0.06, rows)[0].verdict for _ in range(rows)} for _ in range(40)]
    assert sum(bool(verdicts & {"slower", "faster"}) for verdicts in runs) <= 2


@pytest.mark.parametrize(("truth", "verdict"), [(1.1, "slower"), (0.9, "faster")])
def test_a_change_is_confirmed_and_only_by_fresh_pairs(truth, verdict):
    random = np.random.default_rng(0)
    settled = [settle(random, truth, 0.02, 24) for _ in range(50)]
    assert {judgement.verdict for judgement, _ in settled} == {verdict}
    assert min(pairs for _, pairs in settled) == 1 + LOOKS[0]


def test_one_freak_pair_is_no_regression():
    ratios = [Estimate(value, value, value) for value in (2, 1.001, 0.999, 1.002, 1, 0.998)]
    assert judge(ratios, 1, 0.05).verdict != "slower"
