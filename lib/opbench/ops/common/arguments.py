"""Checks that every kernel needs before it may read a tensor through its address."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_in_func_transform = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing
_in_compile = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy, functional


def unreadable(*tensors: Any, dtypes: tuple[torch.dtype, ...] = FLOATS) -> str | None:
    """Why a kernel cannot read these as plain memory, or None. `dtypes` may add storage formats to FLOATS."""
    # A tracer or transform cannot see into a kernel, and would record or differentiate nothing.
    if _in_compile() or _in_func_transform() or _in_jit_trace() or forward_ad._current_level >= 0:
        return "does not run under torch.compile, tracing, torch.func or forward-mode autograd"
    if _dispatch_modes() and any(torch._C._get_dispatch_mode(key) for key in _TRACING_MODES):
        return "does not run under make_fx or with fake tensors"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return f"needs plain tensors, not {type(tensor).__name__}"
        if tensor.dtype not in dtypes:
            return f"needs float32, float16 or bfloat16, not {tensor.dtype}"
        if not _has_storage(tensor) or tensor.is_nested or tensor.is_neg():
            return "needs dense tensors, not sparse, nested, batched or lazily negated ones"
        if not tensor.data_ptr() and tensor.numel():
            return "a tensor has no memory behind it"
    if tensors[0].is_cuda and len({tensor.get_device() for tensor in tensors}) > 1:
        return "the tensors are on different GPUs"
    return None


def require_sizes(**sizes: int) -> None:
    """For input factories."""
    for name, size in sizes.items():
        if size < 0:
            raise ValueError(f"{name} cannot be negative, and is {size}")


def require_floating(dtype: torch.dtype) -> None:
    """For input factories."""
    if dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"needs float64, float32, float16 or bfloat16, not {dtype}")


def widened(tensor: Tensor) -> Tensor:
    """For references, which compute in at least float32 and round once."""
    if not tensor.is_floating_point():
        raise TypeError(f"needs a floating-point tensor, not {tensor.dtype}")
    return tensor if tensor.dtype is torch.float64 else tensor.float()
