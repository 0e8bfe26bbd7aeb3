"""Is each backend right? The float64 oracle, the probes and the verdicts."""

from opbench.targets.arguments import with_gradients
from opbench.validation.api import check
from opbench.validation.expected import Expected
from opbench.validation.plan import CHECK_COLUMNS, CHECK_KEY, CheckOptions, PlannedCheck, plan_checks
from opbench.validation.results import CheckReport
from opbench.validation.rule import OutsideDomain, Rule
from opbench.validation.runner import run_checks

__all__ = [
    "CHECK_COLUMNS",
    "CHECK_KEY",
    "CheckOptions",
    "CheckReport",
    "Expected",
    "OutsideDomain",
    "PlannedCheck",
    "Rule",
    "check",
    "plan_checks",
    "run_checks",
    "with_gradients",
]
