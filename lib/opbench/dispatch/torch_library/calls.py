"""One call of an op, on its way through PyTorch's dispatcher."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch.devices import default_device

SLOT = object()  # marks the place of a tensor that was taken out


@dataclass(frozen=True)
class Call:
    """The arguments of a call, with the backend that it names and its autocast dtype."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    backend: str | None = None  # None: the one that dispatch picks
    autocast: torch.dtype | None = None  # a compiled graph runs with autocast off, so the call carries it

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for value in self.values for tensor in tensors_of(value)]

    @property
    def device_type(self) -> str:
        return next((tensor.device.type for tensor in self.tensors), None) or default_device()

    def with_tensors(self, tensors: Iterable[Any]) -> "Call":
        """Return the call with `tensors`, in order, in place of its own."""
        remaining = iter(tensors)

        def swap(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return (tuple if isinstance(value, tuple) else list)(map(swap, value))
            return next(remaining) if isinstance(value, Tensor) or value is SLOT else value

        args = tuple(map(swap, self.args))
        return replace(self, args=args, kwargs={name: swap(value) for name, value in self.kwargs.items()})

    def run(self, function: Callable[..., Any], *first: Any) -> Any:
        if self.autocast is None:
            return function(*first, *self.args, **self.kwargs)
        with torch.autocast(self.device_type, self.autocast):
            return function(*first, *self.args, **self.kwargs)

    def operator_keywords(self) -> dict[str, Any]:
        options = {"_backend": self.backend, "_autocast": self.autocast}
        return {**self.kwargs, **{name: value for name, value in options.items() if value is not None}}


def tensors_of(value: Any) -> list[Tensor]:
    """Return the tensors in one argument, which may be a list."""
    items = value if isinstance(value, (list, tuple)) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None
