"""Call the functions of an op's own `Rule`."""

from collections.abc import Callable
from typing import Any

import torch

from opbench.errors import describe_error
from opbench.targets.error_locations import line_of
from opbench.validation import state
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.oracle import Oracle
from opbench.validation.rule import Fault, OutsideDomain, Rule


def objection(function: Callable[..., Any], *args: Any) -> str:
    """What a rule's function has against a result, or "". It reads on from the result's name."""
    try:
        with state.Guard(), torch.no_grad():
            answer = function(*args)
        if answer is None:
            return "gets None from the op's own rule, which must return True, False or a reason"
        if isinstance(answer, str) or not answer:
            return f"fails the op's own rule{f': {answer}' if answer else ''}"
    except Exception as error:
        raise_if_out_of_memory(error, "the op's own rule")
        line = line_of(error)
        return f"makes the op's own rule raise {describe_error(error)}{f' at {line}' if line else ''}"
    return ""


def verify(rule: Rule, oracle: Oracle, actual: Any) -> None:
    """Raise a Fault if `rule.verify` objects to what a backend returned, and not to the reference's."""
    assert rule.verify is not None
    expected = oracle.first.result
    if not (reason := objection(rule.verify, oracle.arguments.copy().args, actual, expected)):
        return
    if own := objection(rule.verify, oracle.arguments.copy().args, expected, expected):
        raise OutsideDomain(f"the reference's own result {own}")
    raise Fault("value", f"the result {reason}", subject="the op's own rule")
