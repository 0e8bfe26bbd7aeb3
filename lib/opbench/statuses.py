"""How a row ended (`Status`), how gravely (`Level`) and why (`Cause`). Standard library only."""

import errno
import os
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Any


class Status(StrEnum):
    OK = auto()
    WRONG = auto()
    ERROR = auto()
    CRASHED = auto()
    TIMEOUT = auto()
    SKIPPED = auto()


FAILURES = (Status.WRONG, Status.CRASHED, Status.TIMEOUT, Status.ERROR)  # the most serious first


class Level(StrEnum):
    """How grave a check's finding is, the gravest first. Only under `strict` do the last two fail."""

    FAILURE = auto()  # on inputs of the kind that the factory gives
    WARNING = auto()  # beyond that kind, or a doubtful habit
    REFUSAL = auto()  # the backend rejects the input


class Cause(StrEnum):
    """Why a row is not `ok`. Programs read this; `reason` says the same to people, with the details."""

    # The backend is at fault.
    WRONG_RESULT = auto()
    MUTATES_INPUT = auto()
    CHANGES_STATE = auto()  # of the process: thread count, grad mode and the like
    KEEPS_MEMORY = auto()  # after the call
    REPLACES_CLOCK = auto()
    REFUSED = auto()  # by its own guard, with no declaration
    EXCEPTION = auto()
    KERNEL_FAULT = auto()  # found by the emulator, or a grid beyond CUDA's limits
    CRASH = auto()
    TIMEOUT = auto()
    BROKEN_SOURCE = auto()  # it fails to import or compile on any machine
    DOES_NOT_FIT = auto()  # or compile, on an architecture that was profiled

    # The op's file, factory, reference or declarations are at fault.
    BROKEN_OP = auto()
    REFERENCE_CRASH = auto()  # or the factory's; a hang and a lack of memory too
    LOAD_FAILURE = auto()

    # The machine is at fault.
    UNAVAILABLE = auto()  # a package, compiler or device is missing
    OUT_OF_MEMORY = auto()
    DISK_FULL = auto()
    TERMINATED = auto()  # by SIGTERM, from outside
    MISSING_FEATURE = auto()  # this torch or Triton lacks a private name that opbench needs

    # Nothing is at fault.
    DECLINED = auto()  # by the backend's checker
    OUTSIDE_DOMAIN = auto()  # the factory or the reference rejects the case
    OTHER_DEVICE = auto()
    EMULATED = auto()  # so it is not timed
    NO_BACKWARD = auto()
    OVER_BUDGET = auto()
    NOT_CAPTURABLE = auto()  # in a CUDA graph
    INPUTS_DIFFER = auto()  # between base and head
    FAILED_VALIDATION = auto()  # so it is not timed
    AFTER_FAILURE = auto()  # not run, since an earlier row crashed, hung or did not compile
    KNOWN_DEVIATION = auto()  # it failed a probe for which it declares a deviation
    NOT_APPLICABLE = auto()  # the probe finds nothing to vary in this op
    UNSUPPORTED = auto()  # by the virtual GPU or the emulator

    # Only in a report's `unchecked`.
    AGAINST_ITSELF = auto()  # nothing but the reference ran
    NO_LAUNCH = auto()  # the backend holds a GPU kernel, and launched none

    UNKNOWN = auto()  # only in a stored run that has no `cause` column


OF_THE_OP = (Cause.BROKEN_OP, Cause.REFERENCE_CRASH, Cause.LOAD_FAILURE)  # whichever backend's row has them
WARNED, REFUSED, REFERENCE_CRASHED = "warned", "refused", "reference crashed"


def outcome(status: str, level: object, cause: str) -> str:
    """The word for a row in tallies and figures. It is the status, unless the level or cause says more."""
    if cause == Cause.REFERENCE_CRASH and status != Status.TIMEOUT:
        return REFERENCE_CRASHED
    return WARNED if level == Level.WARNING else REFUSED if level == Level.REFUSAL else status


def unavailable_backends(rows: Iterable[Any]) -> list[tuple[str, str]]:
    """The ops and backends of which no row ran, for want of a package, a compiler or a device.

    `rows` are named tuples, as a frame's `itertuples` gives.
    """
    lacking, present = [], set()
    for row in rows:
        if row.status != Status.SKIPPED or row.cause == Cause.BROKEN_SOURCE:
            present.add((row.op, row.backend))
        elif row.cause == Cause.UNAVAILABLE:
            lacking.append((row.op, row.backend))
    return [pair for pair in dict.fromkeys(lacking) if pair not in present]


def disk_full_or(cause: Cause, output: str) -> Cause:
    """DISK_FULL if `output` has the system's message for it, else `cause`. Compilers give no error number."""
    is_full = any(os.strerror(code) in output for code in (errno.ENOSPC, errno.EDQUOT))
    return Cause.DISK_FULL if is_full else cause
