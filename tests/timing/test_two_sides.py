"""The engine with two sides, as `opbench pr` drives it."""

import ctypes
import os
from dataclasses import replace

import psutil
import pytest
import torch

from opbench.pr.timing_pairs import PairedTimings
from opbench.targets.target import describe
from opbench.timing import TimingOptions

OPTIONS = TimingOptions(dtypes="float32", device="cpu", budget=0.02, threads=1, timeout=30)


def screened(base, head, barred=(), **options):
    pairs = PairedTimings(0.05, lambda message: None)
    pairs.screen(describe(head), base and describe(base), replace(OPTIONS, **options), barred)
    return list(pairs.series.values())


def causes(series):
    return {
        each.item.backend: tuple(row and row.get("cause", "") for row in map(each.row, ("base", "head")))
        for each in series
    }


def test_each_backend_is_paired_with_itself_at_the_base(square):
    series = screened(square(mine=torch.square), square(mine=torch.square, new=torch.square), ["pytorch"])
    assert causes(series) == {"mine": ("", ""), "new": (None, ""), "pytorch": (None, "failed_validation")}
    assert [each.is_compared for each in series] == [True, False, False]
    (result,) = series[0].results
    assert len(result["base"]["samples_us"]) == len(result["head"]["samples_us"]) >= 3


def test_the_sides_are_two_processes_of_which_one_is_stopped(square, tmp_path):
    def looks_at_the_other(x):
        (tmp_path / f"worker {os.getpid()}").touch()
        for other in {int(path.name.split()[1]) for path in tmp_path.glob("worker *")} - {os.getpid()}:
            (tmp_path / psutil.Process(other).status()).touch()
        return x * x

    screened(square(mine=looks_at_the_other), square(mine=looks_at_the_other), backends="mine")
    assert sorted(path.name.split()[0] for path in tmp_path.iterdir()) == ["stopped", "worker", "worker"]


FAULTS = {
    "crash": lambda x: ctypes.string_at(0),
    "exception": lambda x: 1 / 0,
    "wrong_result": lambda x: x + x,
    "mutates_input": lambda x: (x * x, x.data.zero_())[0],
}


@pytest.mark.parametrize("call", [1, 50])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_costs_one_backend_on_one_side(square, from_call, cause, call):
    head = square(bad=from_call(call, FAULTS[cause]), good=torch.square)
    series = screened(square(bad=torch.square, good=torch.square), head, budget=0.1)
    assert causes(series) == {"bad": ("", cause), "good": ("", ""), "pytorch": ("", "")}


def test_sides_whose_inputs_differ_are_not_compared(square):
    head = square({"inputs": lambda dtype, device, rows=4, cols=8: torch.randn(rows, 2 * cols)})
    (series,) = screened(square(), head)
    assert causes([series]) == {"pytorch": ("inputs_differ", "")}
    assert "float32[4, 8], now float32[4, 16]" in series.row("base")["reason"]


def test_a_factory_that_crashes_at_the_base_leaves_the_head_timed(square):
    base = square({"inputs": lambda dtype, device, rows=4, cols=8: ctypes.string_at(0)})
    assert causes(screened(base, square())) == {"pytorch": ("reference_crash", "")}


def test_when_one_side_remembers_its_inputs_both_get_new_values(square):
    last = []

    def remembers(x):
        if not (last and torch.equal(last[0], x)):
            last[:] = x.clone(), x.repeat(5000, 1).square()[:4].clone()
        return last[1].clone()

    (series,) = screened(square(mine=torch.square), square(mine=remembers), backends="mine")
    assert all("new_values" in series.row(side)["flags"] for side in ("base", "head"))


def test_an_op_that_the_base_lacks_is_timed_alone(square):
    assert causes(screened(None, square())) == {"pytorch": (None, "")}
