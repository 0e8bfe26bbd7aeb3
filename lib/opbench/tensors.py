"""Tensors inside nested arguments and results."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opbench._compat.trees import pytree


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)


def total_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))
