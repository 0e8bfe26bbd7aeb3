"""Whoever runs out of memory, the row is skipped and says so: in `check`, and in the timing engine."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import opbench
from opbench.validation import comparison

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


class ExhaustingBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)
    backward = staticmethod(exhaust)


@pytest.mark.parametrize("run", [checked, timed])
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


@pytest.mark.parametrize("run", [checked, timed])
def test_so_is_a_comparison_that_does_not_fit(run, monkeypatch):
    monkeypatch.setattr(comparison, "Verdict", exhaust)
    row = run(square, inexact)
    assert row["status"] == "skipped" and row["reason"].startswith("too large for memory: the comparison")


def test_a_backends_own_memory_error_is_an_error(tmp_path):
    def raises(x):
        raise MemoryError

    assert checked(square, raises, artifacts=tmp_path)["status"] == timed(square, raises)["status"] == "error"
