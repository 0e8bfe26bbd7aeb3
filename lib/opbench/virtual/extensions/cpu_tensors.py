"""Let an extension that is loaded inside `emulate()` take CPU tensors, as other kernels do there.

Its launchers expect CUDA tensors, so a call gets copies on the virtual GPU, which are then copied back.
"""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.jit.emulator import session
from opbench.tensors import tensors_in


def accepting(module: ModuleType) -> ModuleType:
    """A module like this one, whose functions take CPU tensors inside `emulate()`."""
    twin = ModuleType(module.__name__)
    for name, value in vars(module).items():
        setattr(twin, name, _on_copies(value) if isinstance(value, BuiltinFunctionType) else value)
    return twin


def _on_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(tensors_in((args, kwargs)))
        if not session.current() or any(tensor.is_cuda for tensor in given):
            return function(*args, **kwargs)
        originals = {_address(tensor): _bytes(tensor) for tensor in given}
        copies = {address: memory.cuda() for address, memory in originals.items()}
        moved = pytree.tree_map_only(Tensor, lambda t: _view(t, copies[_address(t)]), (args, kwargs))
        result = function(*moved[0], **moved[1])
        homes = {_address(copy): originals[address].copy_(copy) for address, copy in copies.items()}

        def on_cpu(tensor: Tensor) -> Tensor:
            return _view(tensor, homes[_address(tensor)]) if _address(tensor) in homes else tensor.cpu()

        return pytree.tree_map_only(Tensor, on_cpu, result)

    return call


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _view(like: Tensor, memory: Tensor) -> Tensor:
    """A tensor with the layout of `like`, in the storage of `memory`."""
    empty = torch.empty(0, dtype=like.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())
