"""The inputs of the convolution ops, which all have the same dimensions."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbench.ops.common.arguments import require_floating, require_sizes
from opbench.ops.convolution.geometry import Geometry, geometry

DIMENSIONS = {
    "batch": 2,
    "channels": 4,
    "filters": 6,
    "height": 5,
    "width": 7,
    "kernel": 3,
    "stride": 1,
    "padding": 1,
    "dilation": 1,
    "groups": 1,
}
LAYOUT_VARIANT = {"channels_last": [False, True]}


class Layer(NamedTuple):
    """Draws a layer's tensors."""

    sizes: Geometry
    dtype: torch.dtype
    device: str
    channels_last: bool

    def draw(self, *shape: int, scale: float = 1.0) -> Tensor:
        tensor = torch.randn(shape, device=self.device).mul_(scale).to(self.dtype)
        last = self.channels_last and len(shape) == 4
        return tensor.contiguous(memory_format=torch.channels_last) if last else tensor

    def x(self) -> Tensor:
        return self.draw(*self.sizes.x)

    def weight(self) -> Tensor:
        return self.draw(*self.sizes.weight, scale=math.prod(self.sizes.weight[1:]) ** -0.5)

    def bias(self) -> Tensor:
        return self.draw(self.sizes.weight[0])

    def result(self) -> Tensor:
        return self.draw(*self.sizes.result)


def factory(arguments: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Makes an input factory of `arguments(layer, **variants)`, and appends the window to what that gives."""

    def inputs(
        dtype: torch.dtype, device: str, *, channels_last: bool = False, **given: Any
    ) -> tuple[Any, ...]:
        require_floating(dtype)
        sizes = _geometry(**{name: given.pop(name, default) for name, default in DIMENSIONS.items()})
        return *arguments(Layer(sizes, dtype, device, channels_last), **given), *sizes.window

    # An op's dimensions are read from its factory's signature.
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *list(inspect.signature(inputs).parameters.values())[:3],
        *(inspect.Parameter(name, keyword, default=default) for name, default in DIMENSIONS.items()),
        *(own.replace(kind=keyword) for own in list(inspect.signature(arguments).parameters.values())[1:]),
    ]
    vars(inputs)["__signature__"] = inspect.Signature(parameters)
    inputs.__module__, inputs.__qualname__ = arguments.__module__, arguments.__qualname__
    return inputs


def _geometry(
    batch: int, channels: int, filters: int, height: int, width: int, kernel: int, **window: int
) -> Geometry:
    require_sizes(batch=batch)
    groups = window["groups"]
    if groups < 1 or channels % groups or filters % groups:
        raise ValueError(f"groups, {groups}, must divide channels, {channels}, and filters, {filters}")
    if window["padding"] > window["dilation"] * kernel:
        raise ValueError("padding must not be wider than the dilated filter")
    if window["stride"] > max(height, width) + 2 * window["padding"]:
        raise ValueError("stride must not be longer than the padded image")
    return geometry((batch, channels, height, width), (filters, channels // groups, kernel, kernel), **window)
