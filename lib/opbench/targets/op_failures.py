"""A failure of an op itself, for which no backend is to blame: of its file, input factory or reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from opbench.dispatch import REFERENCE
from opbench.errors import LoadError, UsageError, shorten
from opbench.statuses import Cause, Level, Status

# What a worker is doing, which says who is to blame if it dies.
IN_LOADING, IN_FACTORY, IN_REFERENCE = "loading its file", "the input factory", "the reference"


def in_brackets(line: str) -> str:
    """ " (ops.py, line 12)" for "ops.py:12"."""
    return line and f" ({', line '.join(line.rsplit(':', 1))})"


@dataclass(frozen=True)
class OpFailure:
    """Plain data, as a run folder holds it."""

    status: str
    cause: str
    symptom: str
    reason: str
    line: str = ""  # as "ops.py:12"

    @classmethod
    def of(cls, status: Status, cause: Cause, what: str, detail: str, line: str) -> Self:
        """`what` is as in "the reference hung". The line comes early, since summaries cut a reason short."""
        return cls(status.value, cause.value, what, shorten(f"{what}{in_brackets(line)}: {detail}"), line)

    @classmethod
    def of_loading(cls, error: UsageError) -> Self:
        known = error if isinstance(error, LoadError) else LoadError("", str(error))
        what = "it did not load"
        return cls.of(Status(known.status), Cause.LOAD_FAILURE, what, known.problem, known.line)

    def row(self) -> dict[str, Any]:
        return vars(self) | {"kind": self.status, "level": Level.FAILURE.value}

    def skip(self) -> dict[str, Any]:
        """For a row that is not run because of this."""
        reason = "not run, since " + self.reason.partition("\n")[0].removesuffix(" The log ends:")
        return {"status": Status.SKIPPED.value, "cause": Cause.AFTER_FAILURE.value, "reason": reason}


@dataclass
class OpState:
    """What the workers have shown of an op so far. Its checks, timings and profiles share this."""

    has_answered: bool = False  # the factory and the reference have run to their end
    can_trace: bool = True  # they do so at the doubled sizes from which a budget is worked out
    failure: OpFailure | None = None  # nothing more of the op is run
    is_reported: bool = False  # a row holds that failure

    def remaining_rows(self, backends: Sequence[str]) -> list[dict[str, Any]]:
        """A skip for a row of each of `backends`. One, the reference's if it can, holds a new failure."""
        assert self.failure is not None
        rows = [self.failure.skip() for _ in backends]
        if rows and not self.is_reported:
            rows[backends.index(REFERENCE) if REFERENCE in backends else 0] = self.failure.row()
            self.is_reported = True
        return rows
