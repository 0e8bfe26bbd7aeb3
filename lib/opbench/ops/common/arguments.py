"""Checks that every kernel needs before it may read a tensor through its address."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int64, torch.int32)
# A kernel's main dtype, and that of its weights or probabilities.
DTYPE_PAIRS = [(dtype, other) for dtype in FLOATS for other in dict.fromkeys((dtype, torch.float32))]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_in_func_transform = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing
_in_compile = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy, functional


def unreadable(*tensors: Any, dtypes: tuple[torch.dtype, ...] = FLOATS) -> str | None:
    """Why a kernel cannot read these as plain memory of one of the `dtypes`, or None."""
    # A tracer or transform cannot see into a kernel, and would record or differentiate nothing.
    if _in_compile() or _in_func_transform() or _in_jit_trace() or forward_ad._current_level >= 0:
        return "does not run under torch.compile, tracing, torch.func or forward-mode autograd"
    if _dispatch_modes() and any(torch._C._get_dispatch_mode(key) for key in _TRACING_MODES):
        return "does not run under make_fx or with fake tensors"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return f"needs plain tensors, not {type(tensor).__name__}"
        if tensor.dtype not in dtypes:
            *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
            return f"needs {', '.join(others)}{' or ' * bool(others)}{last}, not {tensor.dtype}"
        if not _has_storage(tensor) or tensor.is_nested or tensor.is_neg():
            return "needs dense tensors, not sparse, nested, batched or lazily negated ones"
        if not tensor.data_ptr() and tensor.numel():
            return "a tensor has no memory behind it"
    if tensors[0].is_cuda and len({tensor.get_device() for tensor in tensors}) > 1:
        return "the tensors are on different GPUs"
    return None


def unreadable_indices(indices: Any, beside: Tensor) -> str | None:
    """Likewise, for the integers that go with a readable tensor."""
    if reason := unreadable(indices, dtypes=INDICES):
        return reason
    return None if indices.get_device() == beside.get_device() else "the tensors are on different devices"


def require_values(holds: Tensor, message: str) -> None:
    """For references: raise ValueError unless all of `holds` is true. Compiled, it raises RuntimeError."""
    if _in_compile():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def require_sizes(**sizes: int) -> None:
    """For input factories."""
    for name, size in sizes.items():
        if size < 0:
            raise ValueError(f"{name} cannot be negative, and is {size}")


def require_floating(dtype: torch.dtype) -> None:
    """For input factories."""
    if dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"needs float64, float32, float16 or bfloat16, not {dtype}")


def index_dtype(dtype: torch.dtype) -> torch.dtype:
    """For the factories of ops on integers. Whatever its floating-point dtype, a model indexes in int64."""
    if dtype not in INDICES and not dtype.is_floating_point:
        raise ValueError(f"needs int64 or int32, not {dtype}")
    return dtype if dtype in INDICES else torch.int64


def widened(tensor: Tensor) -> Tensor:
    """For references, which compute in at least float32 and round once."""
    if not tensor.is_floating_point():
        raise TypeError(f"needs a floating-point tensor, not {tensor.dtype}")
    return tensor if tensor.dtype is torch.float64 else tensor.float()
