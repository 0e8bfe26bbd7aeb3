"""The memory that a launch may touch: the allocations that its arguments point into, directly or not."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opbench._compat.cuda import storage_at
from opbench.dispatch.devices import virtual_device
from opbench.errors import shorten
from opbench.jit.emulator.spans import Span
from opbench.virtual.library import runtime

_MOST_TABLE_BYTES = 1 << 20  # a larger allocation is not searched for pointers
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 20, 1 << 48
_TO_NUMBERS = re.compile(
    r"(float|double|(unsigned )?(int|short)|bool|c10::\w+|__half2?|__nv_\w+|float\d)( const)?\*"
)


class Parameter(NamedTuple):
    number: int
    type: str  # empty where it is not known, as is the name
    name: str

    def __str__(self) -> str:
        declared = f"{shorten(self.type, 60)} {self.name}".strip()
        return f"argument {self.number} ({declared})" if declared else f"argument {self.number}"


def spans_of_launch(
    parameters: Sequence[Parameter], arguments: Sequence[bytes], variables: Sequence[Span]
) -> list[Span]:
    """Any aligned eight bytes that point into a live allocation or one of `variables` count as a pointer."""
    labels: dict[tuple[int, int], list[str]] = {}
    tables = list(variables)
    for parameter, value in zip(parameters, arguments, strict=True):
        for offset, span in _pointed_to(value, variables):
            label = str(parameter) if len(value) == 8 else f"the pointer at byte {offset} of {parameter}"
            labels.setdefault(span[1:], []).append(label)
            if not _TO_NUMBERS.fullmatch(parameter.type):
                tables.append(span._replace(label=label))
    for table in tables:  # it grows
        if table.stop - table.start <= _MOST_TABLE_BYTES:
            for _, span in _pointed_to(ctypes.string_at(table.start, table.stop - table.start), variables):
                if span[1:] not in labels:
                    labels[span[1:]] = [f"an allocation that {table.label} points to"]
                    tables.append(span._replace(label=table.label))
    return [Span(" and ".join(names[:3]), *bounds) for bounds, names in labels.items()]


def span_at(address: int, label: str, variables: Sequence[Span]) -> Span | None:
    """The variable or the live allocation that holds `address`."""
    gpu: Any = virtual_device()
    variable = next((span[1:] for span in variables if span.start <= address < span.stop), None)
    bounds = variable or gpu.block_at(address)
    return Span(label, *bounds) if bounds else None


def storages_of(spans: Sequence[Span]) -> list[torch.UntypedStorage]:
    """The CUDA storages behind these spans. Variables and pinned memory have none."""
    return [storage_at(address) for span in spans if (address := runtime.storage_at(span.start))]


def _pointed_to(data: bytes, variables: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    """The offset of each distinct pointer in `data`, and what it points into."""
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    indices = np.flatnonzero((words >= _LOWEST_ADDRESS) & (words < _HIGHEST_ADDRESS))
    for address, index in dict(zip(words[indices].tolist(), indices.tolist(), strict=True)).items():
        if span := span_at(address, "", variables):
            yield 8 * index, span
