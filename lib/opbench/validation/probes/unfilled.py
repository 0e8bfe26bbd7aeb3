"""Run PyTorch code on tensors too large to fill. They get addresses, and untouched pages cost nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import DispatchKey, DispatchKeySet, DispatchMode
from opbench._compat.trees import pytree
from opbench.dispatch.devices import virtual_device
from opbench.tensors import tensors_in

_MOST_FILLED = 1 << 18  # elements
_MAPPED_BYTES = 1 << 30  # from this size on, the virtual GPU maps new pages, which read as zeros
_MEMORY_FRACTION = 1000.0


@contextlib.contextmanager
def large_tensors_unfilled() -> Iterator[None]:
    """On the virtual GPU: an operator that reads or makes a large tensor only allocates its results."""
    gpu = virtual_device()
    fraction = gpu.memory_fraction
    gpu.limit_memory(_MEMORY_FRACTION)
    try:
        with _AllocateOnly():
            yield
    finally:
        gpu.limit_memory(fraction)


class _AllocateOnly(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(tensors_in((args, kwargs)))
        if func.namespace != "aten" and any(tensor.is_cuda for tensor in given):
            with self:  # a custom operator launches kernels, and calls PyTorch itself
                return func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if (
            func.is_view
            or func.namespace != "aten"
            or func is torch.ops.aten.set_.source_Storage_storage_offset
        ):
            return func(*args, **kwargs)
        twins = {id(tensor): _like(tensor, "meta") for tensor in given}
        on_meta = pytree.tree_map_only(Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
        changes = {name: value for name, value in _FOR_META.items() if name in kwargs}
        try:
            shapes = func(*on_meta[0], **on_meta[1] | changes)
        except (NotImplementedError, RuntimeError):  # its result's shape depends on values
            if any(map(_is_large, given)):
                raise
            return func(*args, **kwargs)
        if not any(map(_is_large, [*given, *tensors_in(shapes)])) and "empty" not in func.__name__:
            return func(*args, **kwargs)
        originals = {id(twins[id(tensor)]): tensor for tensor in given}
        device = kwargs.get("device") or ("cuda" if any(tensor.is_cuda for tensor in given) else "cpu")
        return pytree.tree_map_only(
            Tensor,
            lambda made: originals[id(made)] if id(made) in originals else _allocate(made, device),
            shapes,
        )


_FOR_META = {"device": torch.device("meta"), "generator": None, "pin_memory": False}


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _MOST_FILLED


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _allocate(shape: Tensor, device: Any) -> Tensor:
    """Integers may be indices, so they are zeros."""
    tensor = _like(shape, device)
    return tensor if tensor.is_floating_point() or tensor.nbytes >= _MAPPED_BYTES else tensor.zero_()
