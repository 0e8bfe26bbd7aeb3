"""A pytest plugin that runs a covering subset of a large cross product. `--exhaustive` runs all of it.

`@pytest.mark.covering("op dtype", "capability")` keeps enough of a test's slow cases that every op meets
every dtype, and every capability is met. The fixture `covering_checks` does the same to `opbench.check`.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import pytest


def cover(items, requirements, met=(), seed=""):
    """Few `items`, in their order, that meet every requirement but those already `met`: a greedy set cover.

    `requirements(item)` is the set of those that the item meets. `seed` decides between equally good items.
    """
    candidates = [(index, requirements(item)) for index, item in enumerate(items)]
    random.Random(seed).shuffle(candidates)
    met, chosen = set(met), []
    for gain in range(max((len(meets) for _, meets in candidates), default=0), 0, -1):
        for index, meets in candidates:
            if len(meets - met) >= gain:
                met |= meets
                chosen.append(index)
    return [items[index] for index in sorted(chosen)]


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run whole cross products, which takes hours")


@pytest.hookimpl(tryfirst=True)  # before -m and -k, so that they do not change the subset
def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive"):
        return
    by_test, redundant = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("covering"):
            by_test[item.path, item.originalname].append(item)
    for cases in by_test.values():
        slow = [case for case in cases if case.get_closest_marker("slow")]
        met = set().union(*(_combinations(case) for case in cases if case not in slow))
        redundant |= set(slow) - set(cover(slow, _combinations, met))
    config.hook.pytest_deselected(items=list(redundant))
    items[:] = [item for item in items if item not in redundant]


def _combinations(item):
    groups, values = item.get_closest_marker("covering").args, item.callspec.params
    return {(group, *(repr(values[name]) for name in group.split())) for group in groups}


@pytest.fixture
def covering_checks(request, monkeypatch):
    """Makes `opbench.check` run only a `CoveringPlan` of what it planned."""
    from opbench.validation import api

    covering, whole_plan = CoveringPlan(), api.plan_checks

    def plan(target, options):
        return covering.select(target, whole_plan(target, options), options.seed)

    if not request.config.getoption("exhaustive"):
        monkeypatch.setattr(api, "plan_checks", plan)
    return covering


@dataclass
class CoveringPlan:
    """Runs every probe on each backend, but not each in every dtype and variant.

    `base` runs in all of them. The other probes are dealt among those that the backend accepts, so that each
    family of probes meets every dtype and every value of a variant. A backend that compiles for each of them
    gets only one.

    If `thorough`, every probe runs on all its shapes, and each `values` probe in every dtype. Otherwise a
    `shape` probe takes one of its sizes for each dimension, and a `values` probe one of its wide rows.
    """

    thorough: bool = True

    def select(self, target, planned, seed):
        chosen = []
        for backend in dict.fromkeys(check.backend for check in planned):
            checks = [check for check in planned if check.backend == backend and not check.left_out]
            chosen += self._of_one_backend(target, checks, f"{target.name} {backend} {seed}")
        return chosen

    def _of_one_backend(self, target, checks, seed):
        bases = [check for check in checks if check.probe == "base"]
        accepted = [check for check in bases if _is_accepted(target, check)] or bases
        if accepted and target.backends[accepted[0].backend].compiles_per_shape:
            bases = accepted = [random.Random(seed).choice(accepted)]
        kinds = set(map(_kind, accepted))
        others = [check for check in checks if check.probe != "base" and _kind(check) in kinds]
        kept = set(map(id, bases + cover(others, partial(self._requirements, target), seed=seed)))
        return [check for check in checks if id(check) in kept]

    def _requirements(self, target, check):
        case, family, usual = check.case, check.probe.partition(".")[0], target.probed_shape
        if self.thorough:
            shape = tuple(case.shape.items())
        elif family == "shape":
            shape = _stressed_dimension(case.shape, usual)
        else:
            shape = case.shape == usual
        found = {(check.probe, shape), *((family, part) for part in _kind(check))}
        if self.thorough and family == "values" and case.shape == usual:
            found.add((check.probe, case.dtype))
        return {(case.place, requirement) for requirement in found}


def _kind(check):
    return check.case.dtype, *check.case.variant.items()


def _is_accepted(target, check):
    op = target.load()
    args = replace(check.case, device="cpu", virtual=False).make_inputs(op, 0)
    try:
        return op.backends[check.backend].declines(args, {}) is None
    except Exception:  # its checker asks about the tensors' GPU, so only the check itself can tell
        return True


def _stressed_dimension(shape, usual):
    """None if there are several. When one dimension grows large, the validator shrinks the others."""
    changed = [name for name in shape if shape[name] != usual[name]]
    stressed = [name for name in changed if shape[name] > usual[name]] or changed
    return stressed[0] if len(stressed) == 1 else None
