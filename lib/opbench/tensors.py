"""Tensors inside nested arguments and results."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)


def total_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain strided tensor, whose memory says all about its values."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def storage_words(tensor: Tensor) -> Tensor:
    """All of the memory under `tensor`, as integers: NaN equals itself, and wide words compare fast."""
    if not is_dense(tensor):
        return torch.empty(0)
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def memory_bytes(tensors: Iterable[Tensor]) -> int:
    """Bytes of the storages under these tensors: a small view brings the whole tensor that it is cut from."""
    return sum({memory.data_ptr(): memory.nbytes for memory in map(storage_words, tensors)}.values())


def distinct_bytes(tree: Any) -> int:
    """Bytes of the tensors in `tree`, counting a broadcast or repeated tensor once."""
    return sum(_own_bytes(tensor) for tensor in {id(t): t for t in tensors_in(tree)}.values())


def _own_bytes(tensor: Tensor) -> int:
    size = tensor.numel() * tensor.element_size()
    return min(size, tensor.untyped_storage().nbytes()) if is_dense(tensor) else size


def graph_nodes(tensors: Iterable[Tensor]) -> set[Any]:
    """Every node of the autograd graphs behind these tensors."""
    nodes: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes
