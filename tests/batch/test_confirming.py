"""`opbench tune` times rivals again: the rule on simulated ratios, and real workers on a misleading run."""

import json
import math
import random
from types import SimpleNamespace

import pytest

import opbench
from opbench.batch import confirming, provenance, tune
from opbench.changes import paired
from opbench.machine import host
from opbench.params import resolving
from opbench.timing.statistics import Estimate


def verdict_and_workers(first, draw):
    ratios = [Estimate(first, first, first)]
    while not (judgement := paired.judge_gain(ratios, 0.05)).is_final:
        ratios.append(Estimate(*[draw()] * 3))
    return judgement.verdict, len(ratios) - 1


@pytest.mark.parametrize(
    ("truth", "spread", "fewest_wins", "most_wins", "most_workers"),
    [(0.6, 0.1, 100, 100, 5.5), (0.88, 0.05, 95, 100, 9), (1.0, 0.05, 0, 3, 9), (1.0, 0.01, 0, 0, 3.5)],
)
def test_fresh_workers_decide_whatever_the_run_said(truth, spread, fewest_wins, most_wins, most_workers):
    noise, misleading = random.Random(0), 1.1 if truth < 1 else 0.5
    found = [
        verdict_and_workers(misleading, lambda: truth * math.exp(noise.gauss(0, spread))) for _ in range(100)
    ]
    assert fewest_wins <= sum(verdict == "faster" for verdict, _ in found) <= most_wins
    assert sum(workers for _, workers in found) / 100 <= most_workers


def test_a_backend_that_is_level_in_some_processes_and_far_ahead_in_others_wins():
    measured = [0.98, 0.99, 0.69, 0.97, 0.97, 0.66, 0.69, 0.66, 0.94, 0.97, 0.7, 0.69, 0.99, 0.99, 0.65]
    assert verdict_and_workers(0.72, iter(measured).__next__) == ("faster", 15)


KERNELS = """
import os, pathlib, torch, opbench

def inputs(dtype, device, rows=2):
    return (torch.randn(rows, 8, dtype=dtype, device=device),)

@opbench.op(inputs=inputs, dtypes=[torch.float32])
def double(x):
    return x * 2

@double.register("usual")
def usual(x):
    return x + x

@double.register("rival", automatic=False)
def rival(x):
    (pathlib.Path(__file__).parent / f"worker {os.getpid()}").touch()
    return x * (3 if "RIVAL_IS_WRONG" in os.environ else 2)
"""


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confirming")
    (folder / "kernels.py").write_text(KERNELS)
    params = {
        "ops": "kernels.py",
        "device": "cpu",
        "backends": ["usual", "rival"],
        "budget": 0.01,
        "threads": 1,
    }
    (folder / "params.yaml").write_text(json.dumps(params))
    config = resolving.load(folder / "params.yaml")
    options = {"device": "cpu", "backends": params["backends"]}
    checks = opbench.check(config.targets[0], probes="quick", backward=False, **options).frame
    return (
        folder,
        config.params,
        checks,
        opbench.bench(config.targets[0], budget=0.01, threads=1, **options).frame,
    )


@pytest.fixture
def tuned(measured, monkeypatch):
    """Tunes a run in which the rival took `in_run` of the default's time, and later takes `later` of it."""
    folder, params, checks, timings = measured

    def of(in_run, later, changes=(), **meta):
        for path in folder.glob("worker *"):
            path.unlink()
        monkeypatch.setattr(confirming, "time_ratio", lambda *_: Estimate(later, later, later))
        samples = [[in_run if name == "rival" else 1.0] * 8 for name in timings["backend"]]
        rows = timings.assign(**{"samples_us": samples, "disturbed": False, "suspect": False} | dict(changes))
        described = {
            "params": params,
            "cwd": str(folder),
            "code": provenance.digests(params),
            "device": "cpu",
            "jobs": [],
        }
        meta = described | {"hardware": host.hardware()} | meta
        run = SimpleNamespace(
            path=folder, meta=meta, checks=checks, timings=rows, missing=None, complete=True
        )
        found = tune.from_runs([run], "wall", 0.05)
        winners = {str(entry.descriptor): entry.speedup for entry in found.entries}
        return winners, len(list(folder.glob("worker *"))), " ".join(found.notes)

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_run", "later", "changes", "winners", "workers"),
    [
        (0.5, 1.0, {}, {}, 3),
        (1.1, 0.5, {}, {"rival": 2.0}, 5),
        (9.0, 0.5, {"disturbed": True}, {"rival": 2.0}, 5),
        (2.0, 0.5, {}, {}, 0),
    ],
    ids=["a lucky process", "an unlucky process", "a busy CPU", "far behind"],
)
def test_fresh_workers_overrule_the_run(tuned, in_run, later, changes, winners, workers):
    assert tuned(in_run, later, changes) == (winners, workers, "")


@pytest.mark.slow
def test_a_winner_that_is_wrong_in_a_fresh_worker_is_left_out(tuned, monkeypatch):
    monkeypatch.setenv("RIVAL_IS_WRONG", "1")
    winners, _, notes = tuned(0.5, 0.5)
    assert not winners and notes.startswith("double/rival is left out, since it failed when timed again")


@pytest.mark.slow
def test_the_run_decides_while_the_cpu_stays_busy(tuned, monkeypatch):
    monkeypatch.setattr(confirming.rows, "spoil_their_ratio", lambda *_: True)
    winners, workers, notes = tuned(0.5, 1.0)
    assert (winners, workers) == ({"rival": 2.0}, 3) and "alone decided 1 comparison" in notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("meta", "words"),
    [({"hardware": {"cpu": "Another CPU"}}, "other hardware"), ({"code": {}}, "code has changed")],
)
def test_a_run_that_cannot_be_repeated_here_decides_alone_and_runs_no_code(tuned, meta, words):
    winners, workers, notes = tuned(0.5, 1.0, **meta)
    assert (winners, workers) == ({"rival": 2.0}, 0) and "not confirmed" in notes and words in notes
