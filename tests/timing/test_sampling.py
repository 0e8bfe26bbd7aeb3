"""The sampling loop and the statistics together, on a simulated machine with its own time."""

import math
import random
from collections import Counter

import pytest

from opbench.timing import statistics
from opbench.timing.sampling import StoppingRule, sample


class Machine:
    def __init__(self, seed=0, noise=0.0, bursts=False, drift=0.0, second_goes_faster=0.0):
        self.rng, self.noise, self.bursts, self.drift = random.Random(seed), noise, bursts, drift
        self.second_goes_faster = second_goes_faster
        self.time = self.switch_at = 0.0
        self.loaded, self.log = self.rng.random() < 0.5, []

    def run(self, name, seconds):
        seconds *= (1 + self.drift * self.time) * self.rng.lognormvariate(0, self.noise)
        if len(self.log) % 2:
            seconds *= 1 - self.second_goes_faster
        while self.time > self.switch_at:
            self.loaded, self.switch_at = not self.loaded, self.switch_at + self.rng.uniform(0.05, 0.6)
        if self.bursts and self.loaded:
            seconds = 2 * seconds + (0.004 if self.rng.random() < 0.15 else 0)
        self.time += seconds
        self.log.append(name)
        return seconds

    def sample(self, costs, budget=0.5, shortest=3e-4, at_least=0.0, **options):
        sources = {name: Function(self, name, cost, shortest) for name, cost in costs.items()}
        rule = StoppingRule(budget, at_least, baseline="f")
        return sample(sources, rule, seed=self.rng.random(), now=lambda: self.time, **options)


class Function:
    overhead = 1e-6  # of a sample, however many calls it holds

    def __init__(self, machine, name, cost, shortest):
        self.machine, self.name, self.shortest_sample, self.count = machine, name, shortest, 0
        self.cost = cost if callable(cost) else lambda count: cost

    def measure(self, calls):
        self.count += calls
        return self.machine.run(self.name, self.overhead + calls * self.cost(self.count)) / calls


def ratios(true_ratio, trials=100, **conditions):
    runs = (Machine(seed, **conditions).sample({"f": 1e-3, "g": 1e-3 * true_ratio}) for seed in range(trials))
    return [statistics.ratio(run.seconds["g"], run.seconds["f"]) for run in runs]


CONDITIONS = {
    "quiet enough to stop early": {"noise": 0.01},
    "bursts": {"noise": 0.03, "bursts": True},
    "drift": {"noise": 0.03, "drift": 2.0},
    "order matters": {"noise": 0.02, "second_goes_faster": 0.03},
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_identical_work_is_covered_and_rarely_called_different(name):
    found = ratios(1.0, **CONDITIONS[name])
    verdicts = Counter(map(statistics.verdict, found))
    assert sum(ratio.low <= 1 <= ratio.high for ratio in found) >= 92
    assert verdicts["faster"] + verdicts["slower"] <= 3


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_five_percent_slowdown_is_found(name):
    found = ratios(1.05, trials=50, **CONDITIONS[name])
    assert sum(statistics.verdict(ratio) == "slower" for ratio in found) >= 48
    assert max(abs(ratio.value / 1.05 - 1) for ratio in found) < 0.025


def test_each_round_holds_every_source_in_a_random_order():
    machine = Machine(noise=0.2)
    machine.sample(dict.fromkeys("fgh", 1e-3))
    orders = Counter("".join(machine.log[i : i + 3]) for i in range(0, len(machine.log), 3))
    assert set(orders) == {"fgh", "fhg", "gfh", "ghf", "hfg", "hgf"}


def test_it_stops_when_the_interval_is_tight_or_else_when_the_budget_is_spent():
    calm, noisy, boosting = Machine(noise=0.001), Machine(noise=0.3), Machine(noise=0.001)
    calm.sample({"f": 1e-3, "g": 1e-3})
    noisy.sample({"f": 1e-3, "g": 1e-3})
    boosting.sample({"f": 1e-3, "g": 1e-3}, at_least=0.4)
    assert calm.time < 0.3
    assert 0.5 <= noisy.time < 0.51
    assert boosting.time >= 0.4


@pytest.mark.parametrize(("cost", "rounds"), [(0.1, 6), (60.0, 3)])
def test_slow_calls_overrun_the_budget_only_for_the_fewest_rounds(cost, rounds):
    assert Machine().sample({"f": cost, "g": cost}).rounds == rounds


def test_short_calls_are_batched_until_the_clock_does_not_show():
    samples = Machine().sample({"f": 1e-7, "g": 1e-2})
    assert statistics.median(samples.seconds["f"]).value == pytest.approx(1e-7, rel=0.05)
    assert samples.calls["g"] == 1


def test_sources_of_like_speed_share_a_batch_size():
    samples = Machine().sample({"f": 1e-5, "g": 1.3e-5, "h": 1e-2})
    assert samples.calls["f"] == samples.calls["g"] > 1


def test_a_cold_clock_is_never_batched():
    assert Machine().sample({"f": 1e-5}, shortest=0, budget=0.01).calls == {"f": 1}


def test_warm_up_lasts_until_times_stop_falling():
    samples = Machine().sample(
        {"f": 1e-3, "g": lambda count: 1e-3 * (1 + 3 * math.exp(-count / 8))}, budget=1
    )
    assert max(samples.seconds["g"]) < 1.05e-3


def fails_after(limit):
    def cost(count):
        if count > limit:
            raise RuntimeError("worn out")
        return 1e-3

    return cost


@pytest.mark.parametrize("limit", [0, 100])
def test_a_failing_source_is_dropped_and_the_rest_stay_paired(limit):
    costs = {"f": 1e-3, "g": 1e-3, "h": fails_after(limit)}
    samples = Machine(noise=0.1).sample(costs, drops=RuntimeError)
    assert list(samples.seconds) == ["f", "g"]
    assert len(samples.seconds["f"]) == len(samples.seconds["g"]) > 100


def test_any_other_error_propagates():
    with pytest.raises(RuntimeError, match="worn out"):
        Machine().sample({"f": fails_after(5)})
