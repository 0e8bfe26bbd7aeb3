"""Private names that checks and timings use. Losing one skips the rows that need it, or slows them down."""

import functools
from collections.abc import Callable

import torch

from opbench._compat import private

decompositions = private("torch._decomp.decomposition_table", "the oracle's rounding noise")
_version = private("torch.Tensor._version", "finding the inputs that the reference writes to")

# These are faster than their public equivalents, which take their place when they are gone.
_get_precision = private("torch._C._get_fp32_precision_getter", "")
_set_precision = private("torch._C._set_fp32_precision_setter", "")
_count_function_modes = private("torch._C._len_torch_function_stack", "") or (lambda: 1)
set_deterministic = (
    private("torch._C._set_deterministic_algorithms", "") or torch.use_deterministic_algorithms
)


def version_of(tensor: torch.Tensor) -> int:
    """A counter that each in-place change raises."""
    return tensor._version if _version else _version()


def fp32_precision(library: str, operation: str) -> tuple[Callable[[], str], Callable[[str], None]]:
    """The getter and setter of one `torch.backends.*.fp32_precision`."""
    if _get_precision and _set_precision:
        return (
            functools.partial(_get_precision, library, operation),
            functools.partial(_set_precision, library, operation),
        )
    owner = getattr(getattr(torch.backends, library if operation == "matmul" else "cudnn"), operation)
    return lambda: owner.fp32_precision, functools.partial(setattr, owner, "fp32_precision")


def default_device() -> torch.device:
    """`torch.get_default_device()`, which is slow, so asked only where a function mode may have set one."""
    return torch.get_default_device() if _count_function_modes() else torch.device("cpu")


def delay_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy. Looked up late, since the virtual GPU replaces it."""
    private("torch.cuda._sleep", "holding a CUDA stream")(cycles)
