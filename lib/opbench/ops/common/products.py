"""What ops built on matrix products share: the dtype that they compute in, and their activations."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench._compat.dispatcher import autocast_is_on, onednn_has_bfloat16, onednn_has_float16
from opbench.ops.common.arguments import unreadable

MOST_TERMS = 64  # of a sum in 16 bits that stays within what rounding explains
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def activation_named(name: str) -> Callable[[Tensor], Tensor]:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; there are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off for this tensor's device, since built-in ops keep their inputs' dtype."""
    if autocast_is_on() and not tensor.is_meta:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def library_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which to hand this tensor to the vendor's library.

    Where oneDNN has no kernels for a 16-bit dtype, PyTorch's stand-ins are several times slower than
    converting to float32, and some of them add up in 16 bits.
    """
    return tensor.dtype if not tensor.is_cpu or _cpu_multiplies(tensor.dtype) else torch.float32


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype.itemsize > 2:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    return onednn_has_bfloat16() if dtype is torch.bfloat16 else onednn_has_float16()


def unlike(*tensors: Tensor | None) -> str | None:
    """Why those that are given are not plain tensors of one dtype, or None."""
    given = [tensor for tensor in tensors if tensor is not None]
    if reason := unreadable(*given):
        return reason
    if any(tensor.dtype is not given[0].dtype for tensor in given):
        return f"needs one dtype, not {' and '.join(dict.fromkeys(str(tensor.dtype) for tensor in given))}"
    return None


def objection(require: Callable[..., Any], *args: Any) -> str | None:
    """Return the message that `require(*args)` raises, or None. A checker declines with it."""
    try:
        require(*args)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
