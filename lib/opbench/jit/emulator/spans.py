"""The memory that a launch may touch: from the first to the last byte of each tensor argument."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor


class Span(NamedTuple):
    label: str
    start: int
    stop: int


def spans_of(tensors: Iterable[tuple[str, Tensor]]) -> list[Span]:
    return [Span(label, t.data_ptr(), t.data_ptr() + _extent(t)) for label, t in tensors if t.numel()]


def locate(address: int, size: int, spans: Sequence[Span]) -> str:
    """Describe an out-of-bounds address by its distance from the nearest tensor."""
    if address < 4096 or not spans:
        return f"at address {address:#x}, through a null pointer or an empty tensor"
    near = min(spans, key=lambda span: max(span.start - address, address - span.stop + 1))
    if address < near.start:
        return f"starting {near.start - address} bytes before {near.label}"
    return f"ending {address + size - near.stop} bytes past the end of {near.label}"


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
