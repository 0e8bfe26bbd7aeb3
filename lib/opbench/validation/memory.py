"""The `Cause` of an exception. Running out of memory skips a row: it does not make a backend wrong."""

import torch

from opbench._compat import MissingFeature
from opbench.dispatch import Declined
from opbench.errors import BrokenSource, describe_error
from opbench.jit.emulator.session import OverBudget
from opbench.jit.errors import KernelFault, Unsupported
from opbench.jit.geometry import GridTooLarge
from opbench.statuses import Cause, disk_full_or
from opbench.validation.rule import NoBackward, OutsideDomain

# Libraries, drivers and compilers that fail to allocate raise no common type.
_REFUSALS = (
    "can't allocate memory",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "[CUDA]: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "_STATUS_ALLOC_FAILED",
    "_DEVICE_ALLOCATION_FAILED",
)
_OVERFLOWS = ("size calculation overflowed", "integer multiplication overflow")
_CAUSES = {  # subclasses first
    OverBudget: Cause.OVER_BUDGET,
    Unsupported: Cause.UNSUPPORTED,
    KernelFault: Cause.KERNEL_FAULT,
    GridTooLarge: Cause.KERNEL_FAULT,
    NoBackward: Cause.NO_BACKWARD,
    Declined: Cause.DECLINED,
    OutsideDomain: Cause.OUTSIDE_DOMAIN,
    MissingFeature: Cause.MISSING_FEATURE,
    BrokenSource: Cause.BROKEN_SOURCE,
    SyntaxError: Cause.BROKEN_SOURCE,
}


class TooLarge(torch.OutOfMemoryError):
    """A lack of memory, whose message is the row's reason and says who ran out."""


def cause_of(error: BaseException) -> Cause:
    """The cause for a row that `error` ended. A plain MemoryError is an EXCEPTION, as in a backend."""
    other = Cause.OUT_OF_MEMORY if allocation_failed(error) else Cause.EXCEPTION
    cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), other)
    return disk_full_or(cause, str(error))


def allocation_failed(error: BaseException) -> bool:
    """Whether torch or a GPU library was refused memory. In a backend, only this is no error."""
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _REFUSALS)


def is_out_of_memory(error: BaseException) -> bool:
    """Also counts Python's MemoryError, and a size that no memory could hold."""
    overflowed = any(text in str(error) for text in _OVERFLOWS)
    return isinstance(error, MemoryError) or overflowed or allocation_failed(error)


def too_large(error: BaseException, who: str = "") -> TooLarge:
    """`error` as a row's reason. One that is a reason already stays as it is."""
    if isinstance(error, TooLarge):
        return error
    return TooLarge(f"too large for memory: {who and f'{who} raises '}{describe_error(error)}")


def raise_if_out_of_memory(error: BaseException, who: str) -> None:
    """Raise TooLarge if `error` is a lack of memory. For handlers that catch every exception."""
    if is_out_of_memory(error):
        raise too_large(error, who) from None
