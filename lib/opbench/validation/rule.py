"""The rule that turns an error into a verdict, and the ways a probe can end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opbench.dispatch import Declined


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How values are judged. Shapes, dtypes, mutation and the rest of the contract are always checked.

    Attributes:
        limit: how many times the reference's own error (with its floors) a backend may make.
        bias: the largest mean signed error allowed, in units in the last place. None: not checked.
        rtol, atol: giving either replaces the two above with `|error| <= atol + rtol * |oracle|`.
        compare: replaces all of the above. `compare(actual, oracle)` gives True, False or a reason.
        verify: likewise, for all outputs at once. `verify(args, actual, expected)` takes the call's
            arguments, and what the backend and the reference returned.
        reason: why this op needs its own rule; shown in the report.
    """

    limit: float = 10.0
    bias: float | None = 0.25
    rtol: float | None = None
    atol: float | None = None
    compare: Callable[[Tensor, Tensor], bool | str] | None = None
    verify: Callable[[tuple[Any, ...], Any, Any], bool | str] | None = None
    reason: str = ""

    def __post_init__(self) -> None:
        for name in ("compare", "verify"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise ValueError(f"a rule's {name} must be a function, not {getattr(self, name)!r}")
        if not self.limit > 0 or (self.bias is not None and not self.bias > 0):
            raise ValueError("a rule's limit and bias must be positive")
        if (self.rtol or 0) < 0 or (self.atol or 0) < 0:
            raise ValueError("a rule's rtol and atol cannot be negative")

    @property
    def has_tolerances(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def __str__(self) -> str:
        if self == Rule():
            return "default"
        if self.verify:
            text = f"verify={getattr(self.verify, '__name__', 'custom')}"
        elif self.compare:
            text = f"compare={getattr(self.compare, '__name__', 'custom')}"
        elif self.has_tolerances:
            text = f"rtol={self.rtol or 0:g} atol={self.atol or 0:g}"
        else:
            text = f"limit={self.limit:g} bias={self.bias}"
        return f"{text} ({self.reason})" if self.reason else text


class OutsideDomain(Exception):
    """The factory or the reference rejects this input, so no backend can be wrong on it."""


class NoBackward(Declined):
    """The backend has no backward pass, or gradients were not asked for."""


@dataclass(eq=False)
class Fault(Exception):
    """A backend did something wrong. `kind` and `reason` go into the columns of those names."""

    kind: str
    reason: str
    margin: float | None = None
    excess: Tensor | None = None  # each element's error over its allowance: above 1 is wrong
    tensors: dict[str, Any] = field(default_factory=dict)
    subject: str = ""  # the result or argument at fault, which tells faults of one kind apart
    in_backward: bool = False  # it is an exception that the backward raised
    remedy: str = ""  # the declaration that would settle it, if not a deviation

    def __str__(self) -> str:
        return self.reason
