"""Running out of memory, which skips a row: it says nothing about whether a backend is right."""

import torch

from opbench.errors import describe_error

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


class TooLarge(torch.OutOfMemoryError):
    """Its message is the row's reason, and says who ran out of memory."""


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
    """For handlers of any exception, which must not take a lack of memory for something else."""
    if is_out_of_memory(error):
        raise too_large(error, who) from None
