"""How a row ended (`Status`) and why (`Cause`). Rows store their values. Standard library only."""

from enum import StrEnum, auto


class Status(StrEnum):
    OK = auto()
    WRONG = auto()
    ERROR = auto()
    CRASHED = auto()
    TIMEOUT = auto()
    SKIPPED = auto()


FAILURES = (Status.WRONG, Status.CRASHED, Status.TIMEOUT, Status.ERROR)  # the most serious first


class Cause(StrEnum):
    """Why a row is not `ok`. Programs read this; `reason` says the same to people, with the details."""

    # The backend is at fault.
    WRONG_RESULT = auto()
    MUTATES_INPUT = auto()
    CHANGES_STATE = auto()  # of the process: thread count, grad mode and the like
    REPLACES_CLOCK = auto()
    EXCEPTION = auto()
    CRASH = auto()
    TIMEOUT = auto()
    BROKEN_SOURCE = auto()  # it fails to import or compile on any machine

    # The op's factory, reference or declarations are at fault.
    BROKEN_OP = auto()

    # The machine is at fault.
    UNAVAILABLE = auto()  # a package, compiler or device is missing
    OUT_OF_MEMORY = auto()
    DISK_FULL = auto()
    TERMINATED = auto()  # by SIGTERM, from outside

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
