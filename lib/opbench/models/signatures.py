"""Describe a call's arguments by their layouts and scalar values, leaving out the tensors' contents."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.targets.calls import dense_strides, extent
from opbench.targets.cases import value_label

ALIGNMENT = 16  # bytes: the widest load of a GPU, and what Triton specialises a kernel on


@dataclass(frozen=True)
class Layout:
    dtype: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0  # in elements, from an aligned address
    shares: str = ""  # the argument whose memory this one overlaps; their offsets count from one address

    @property
    def is_dense(self) -> bool:
        return self.stride == dense_strides(self.size)

    def __str__(self) -> str:
        stride = "" if self.is_dense else f" stride {list(self.stride)}"
        place = (f" offset {self.offset}" if self.offset else "") + (self.shares and f" in {self.shares}")
        return f"{self.dtype}{list(self.size)}{stride}{place}"


@dataclass(frozen=True)
class Scalar:
    """None, a flag, a number or a string. 1, 1.0 and True are three values."""

    text: str
    value: Any = field(compare=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Opaque:
    """An argument that a params file cannot hold. It is reproduced only if the factory gives the same."""

    text: str
    key: Hashable = None  # None: it cannot be compared, so it is never taken for the factory's

    def __str__(self) -> str:
        return self.text


Leaf = Layout | Scalar | Opaque


def describe_leaves(leaves: Mapping[str, Any]) -> dict[str, Leaf]:
    """A description of each argument, by name. Overlapping tensors name the one whose memory they share."""
    found = {name: _describe(leaf) for name, leaf in leaves.items()}
    layouts = {name: leaf for name, leaf in found.items() if isinstance(leaf, Layout) and 0 not in leaf.size}
    # Meta tensors have no addresses, so storages are told apart by identity.
    memories: dict[tuple[int, str], list[str]] = {}
    for name, layout in layouts.items():
        memories.setdefault((id(leaves[name].untyped_storage()), layout.dtype), []).append(name)
    for names in memories.values():
        first, start, end = "", 0, 0
        for name in sorted(names, key=lambda name: leaves[name].storage_offset()):
            layout, place = layouts[name], leaves[name].storage_offset()
            if place < end:
                found[name] = replace(layout, offset=place - start, shares=first)
            else:
                first, start = name, place - layout.offset
            end = max(end, place + extent(layout.size, layout.stride))
    return found


def _describe(leaf: Any) -> Leaf:
    if isinstance(leaf, Tensor):
        return _tensor(leaf)
    if leaf is None or type(leaf) in (bool, int, str) or (type(leaf) is float and math.isfinite(leaf)):
        return Scalar(repr(leaf), leaf)
    if isinstance(leaf, (float, complex, torch.dtype, torch.device)):
        return Opaque(str(leaf), str(leaf))
    text = getattr(leaf, "__name__", f"a {type(leaf).__name__}")
    try:
        hash(leaf)
    except TypeError:
        return Opaque(text)
    return Opaque(text, (leaf,))


def _tensor(tensor: Tensor) -> Leaf:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return Opaque(f"a {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return Opaque("a sparse, nested or quantized tensor")
    size, dense = tuple(tensor.shape), dense_strides(tensor.shape)
    if not tensor.numel():
        return Layout(value_label(tensor.dtype), size, dense)
    # No address depends on the stride of a dimension of one element, and views set it at will.
    stride = tuple(
        usual if n == 1 else own for n, own, usual in zip(size, tensor.stride(), dense, strict=True)
    )
    address = tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    return Layout(value_label(tensor.dtype), size, stride, address % ALIGNMENT // tensor.element_size())


def in_words(leaves: Mapping[str, Leaf]) -> str:
    return ", ".join(f"{name}={leaf}" for name, leaf in leaves.items())


@dataclass(frozen=True)
class CallSignature:
    """An op, its arguments' descriptions and its modes. Calls that share one differ only in tensor values."""

    proxy: OpsProxy
    device: str
    leaves: tuple[tuple[str, Leaf], ...]
    gradients: tuple[str, ...]  # the arguments that need one
    autocast: torch.dtype | None

    @property
    def direction(self) -> str:
        return "forward+backward" if self.gradients else "forward"


@dataclass
class CallCounts:
    count: int = 0
    backward: int = 0  # calls that a backward pass then went through
    traced: bool = False  # some came through a compiled graph or a transform, which hides autograd
    examples: list[tuple[Any, ...]] = field(default_factory=list)

    def count_backward(self, gradients: Any) -> None:
        self.backward += 1


Recorded = Mapping[CallSignature, CallCounts]
