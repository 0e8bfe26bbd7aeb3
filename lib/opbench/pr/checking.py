"""Validate the working tree, and then the base wherever it has to say whether a problem is new."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from opbench import validation
from opbench.changes.statuses import Pair
from opbench.errors import UsageError
from opbench.pr.sides import case_at_base
from opbench.statuses import FAILURES
from opbench.store.journal import Row, key_of
from opbench.targets.target import Target
from opbench.validation import CHECK_KEY, CheckOptions, PlannedCheck


def check_both(
    head: Target, base: Target | None, options: CheckOptions, scratch: Path, record: Callable[[Row], None]
) -> list[Pair]:
    """Each check of `head`, with the base's row where that check failed or was skipped."""
    planned = validation.plan_checks(head, options)
    rows = {}
    for row in validation.run_checks(head, planned, options):
        record(row)
        rows[key_of(row, CHECK_KEY)] = row
    # All of a failing backend's probes, since an earlier call may set a failure up.
    failing = {row["backend"] for row in rows.values() if row["status"] in FAILURES}
    doubtful = [
        check
        for check in planned
        if not check.left_out and (check.backend in failing or rows[_key(check)]["status"] == "skipped")
    ]
    at_base = _check_base(head, base, doubtful, replace(options, artifacts=scratch)) if base else {}
    return [(row, at_base.get(key)) for key, row in rows.items()]


def _check_base(
    head: Target, base: Target, checks: list[PlannedCheck], options: CheckOptions
) -> dict[tuple[str, ...], Row]:
    twins = {
        _key(check): replace(check, case=case)
        for check in checks
        if check.backend in base.backends and (case := case_at_base(check.case, head, base))
    }
    distinct = list({_key(twin): twin for twin in twins.values()}.values())
    rows = {}
    with contextlib.suppress(UsageError):  # a base that cannot be checked excuses nothing
        for row in validation.run_checks(base, distinct, options):
            rows[key_of(row, CHECK_KEY)] = row
    return {key: rows[_key(twin)] for key, twin in twins.items() if _key(twin) in rows}


def _key(check: PlannedCheck) -> tuple[str, ...]:
    return key_of(check.key(), CHECK_KEY)
