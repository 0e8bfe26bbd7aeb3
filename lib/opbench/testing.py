"""One line in a pytest file checks an op on every backend.

test_relu2 = opbench.testing.backend_tests(relu2)
"""

import warnings
from collections.abc import Callable
from typing import Any

import pytest

from opbench.dispatch import REFERENCE
from opbench.statuses import Cause
from opbench.targets.resolving import resolve_targets
from opbench.targets.sizes import shapes_by_op
from opbench.targets.target import Target
from opbench.validation import CheckReport, check, coverage, wording
from opbench.validation.grouping import by_cause, records

__all__ = ["backend_tests"]


def backend_tests(
    target: Any,
    candidate: Callable[..., Any] | None = None,
    *,
    inputs: Callable[..., Any] | None = None,
    backends: Any = None,
    **options: Any,
) -> Callable[..., None]:
    """A test function with a case for each op and backend. Takes what `opbench.check` takes.

    A backend that is unavailable here is skipped with its reason, and so is one that passes but leaves out
    one of `shapes`. One that is available but ran on nothing fails, as does a shape outside the op's domain.
    Warnings and refusals go to pytest's summary of warnings, and fail with `strict=True`.
    """
    targets = resolve_targets(target, candidate, inputs=inputs, timeout=options.get("timeout"))
    shapes = shapes_by_op(options.pop("shapes", None), (each.name for each in targets))
    cases = [
        pytest.param(each, backend, id=f"{each.name}-{backend}")
        for each in targets
        for backend in each.select_backends(backends)
    ]

    @pytest.mark.parametrize(("op", "backend"), cases)
    def test(op: Target, backend: str) -> None:
        report = check(op, backends=backend, shapes=shapes[op.name], **options)
        if (report.frame.kind == "unavailable").any():
            pytest.skip(report.frame.reason.iloc[0])
        if _only_leaves_out_shapes(report):
            pytest.skip(report.headline())
        if not report.ok:
            pytest.fail(report.summary(), pytrace=False)
        if list(op.backends) == [REFERENCE] and backends is None:
            pytest.skip(f"{op.name} has no backend but its reference, so no kernel was checked")
        for text in wording.texts(by_cause(records(report.frame))):
            warnings.warn(text, stacklevel=1)

    return test


def _only_leaves_out_shapes(report: CheckReport) -> bool:
    """Whether the backend would pass, but for given shapes that are valid and that it did not run."""
    rows = records(report.frame)
    causes = {row["cause"] for row in coverage.unchecked_shapes(rows)}
    is_sound = report.failures.empty and not coverage.unchecked_ops(rows)
    return is_sound and bool(causes) and Cause.OUTSIDE_DOMAIN not in causes
