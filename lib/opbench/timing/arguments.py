"""A call's tensors as plain memory: copied, compared and overwritten bit for bit."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.targets.arguments import copy_tensors
from opbench.tensors import map_tensors, tensors_in

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Arguments:
    """An op's arguments, and the gradients that reach its outputs when backward is timed too."""

    def __init__(self, args: tuple[Any, ...], upstream: Sequence[Tensor] = ()) -> None:
        self.args, self.upstream = args, list(upstream)
        self.leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        self.tensors = tensors_in((args, self.upstream))

    @functools.cached_property
    def memory_bytes(self) -> int:
        """What a copy takes: a small view brings the whole tensor that it is cut from."""
        return memory_bytes(self.tensors)

    def copy(self) -> "Arguments":
        copies = iter(copy_tensors({str(i): tensor for i, tensor in enumerate(self.tensors)}).values())
        tree = map_tensors(lambda t: next(copies).requires_grad_(t.requires_grad), (self.args, self.upstream))
        return Arguments(*tree)

    def differences(self, other: "Arguments") -> set[int]:
        """Positions in `tensors` whose layout or bits are not `other`'s."""
        pairs = enumerate(zip(self.tensors, other.tensors, strict=True))
        return {i for i, (a, b) in pairs if _layout(a) != _layout(b) or not torch.equal(_bits(a), _bits(b))}

    def overwrite(self, other: "Arguments", positions: Iterable[int]) -> None:
        """Take `other`'s values. Addresses and version counters stay, so a cache cannot tell."""
        for position in positions:
            _bits(self.tensors[position]).copy_(_bits(other.tensors[position]))

    def can_take_values_of(self, other: "Arguments") -> bool:
        mine, theirs = (pytree.tree_leaves((each.args, each.upstream)) for each in (self, other))
        return len(mine) == len(theirs) and all(map(_interchangeable, mine, theirs))

    def name(self, position: int, names: Sequence[str]) -> str:
        """What to call `tensors[position]` in a message, given the names of the op's arguments."""
        owners = [index for index, arg in enumerate(self.args) for _ in tensors_in(arg)]
        if position >= len(owners):
            return "the upstream gradient"
        owner = owners[position]
        return names[owner] if owner < len(names) else f"argument {owner}"


def _is_dense(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    if not _is_dense(tensor):
        return tensor.dtype, tensor.layout
    memory = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), memory


def _bits(tensor: Tensor) -> Tensor:
    """All of the memory under `tensor`, as integers: NaN equals itself, and wide words compare fast."""
    if not _is_dense(tensor):
        return torch.empty(0)
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def _interchangeable(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _is_dense(a) and _layout(a) == _layout(b)
    return a is b or (isinstance(a, _PLAIN) and isinstance(b, _PLAIN) and a == b)


def memory_bytes(tensors: Iterable[Tensor]) -> int:
    """Bytes of the storages under these tensors."""
    return sum({memory.data_ptr(): memory.nbytes for memory in map(_bits, tensors)}.values())


def distinct_bytes(tree: Any) -> int:
    """Bytes of the tensors in `tree`, counting a broadcast or repeated tensor once."""
    return sum(_own_bytes(tensor) for tensor in {id(t): t for t in tensors_in(tree)}.values())


def _own_bytes(tensor: Tensor) -> int:
    size = tensor.numel() * tensor.element_size()
    return min(size, tensor.untyped_storage().nbytes()) if _is_dense(tensor) else size
