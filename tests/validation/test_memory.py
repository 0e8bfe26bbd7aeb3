"""Whoever runs out of memory, the row is skipped and says so: in `check`, `bench` and a side of `pr`."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import opbench
from opbench.targets.target import resolve_targets
from opbench.timing.engine import Corner
from opbench.timing.options import TimingOptions
from opbench.timing.plan import plan_timings
from opbench.validation import expected

OPTIONS = {"dtypes": "float32", "device": "cpu", "isolate": False}


def inputs(dtype, device, rows=8, cols=64):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def exhaust(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_the_card(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def exhaust_cublas(*_):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def square(x):
    return x * x


def inexact(x):
    """Wrong, and far enough off that every floor is computed."""
    return x * x * (1 + 1e-4)


def exhausting(when):
    return lambda x: exhaust() if when(x) else x * x


def checked(reference, candidate, **options):
    report = opbench.check(reference, candidate, inputs=inputs, only="base", **OPTIONS | options)
    return report.frame.set_index("backend").loc["candidate"]


def timed(reference, candidate):
    directions = "forward+backward"
    timings = opbench.bench(
        reference, candidate, inputs=inputs, budget=0.01, directions=directions, **OPTIONS
    )
    return timings.frame.set_index("backend").loc["candidate"]


def dueled(reference, candidate):
    (target,) = resolve_targets(reference, candidate, inputs=inputs)
    options = TimingOptions(dtypes=["float32"], device="cpu")
    corner = Corner(target, options, 0)
    try:
        posed = corner.do("pose", plan_timings(target, options)[0].case, "forward+backward", 1, False)
        return (corner.do("enter", "candidate") if isinstance(posed, list) else posed).row
    finally:
        corner.leave()


class ExhaustingBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)
    backward = staticmethod(exhaust)


@pytest.mark.parametrize("run", [checked, timed, dueled])
@pytest.mark.parametrize(
    ("reference", "candidate", "who"),
    [
        (square, exhaust, ""),
        (square, exhaust_the_card, ""),
        (square, exhaust_cublas, ""),
        (square, lambda x: ExhaustingBackward.apply(x), ""),
        (exhaust, square, "the reference"),
        (lambda x: ExhaustingBackward.apply(x), square, "the reference's backward"),
        (exhausting(lambda x: x.dtype == torch.float64), inexact, "the oracle"),
        (
            exhausting(lambda x: x.dtype == torch.float64 and _get_current_dispatch_mode()),
            inexact,
            "the oracle",
        ),
    ],
    ids=["host", "card", "cublas", "backward", "reference", "its backward", "float64", "noise"],
)
def test_the_row_is_skipped_with_the_reason(run, reference, candidate, who):
    row = run(reference, candidate)
    assert row["status"] == "skipped" and row["reason"].startswith(f"too large for memory: {who}")


@pytest.mark.parametrize("run", [checked, timed, dueled])
def test_so_is_a_comparison_that_does_not_fit(run, monkeypatch):
    monkeypatch.setattr(expected, "Verdict", exhaust)
    row = run(square, inexact)
    assert row["status"] == "skipped" and row["reason"].startswith("too large for memory: the comparison")


def test_a_backends_own_memory_error_is_an_error(tmp_path):
    def raises(x):
        raise MemoryError

    assert checked(square, raises, artifacts=tmp_path)["status"] == timed(square, raises)["status"] == "error"
