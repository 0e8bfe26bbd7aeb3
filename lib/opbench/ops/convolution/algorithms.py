"""The algorithms of a convolution and of its two gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench.ops.common.products import library_dtype, without_autocast
from opbench.ops.convolution.geometry import Geometry, memory_format

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


class Algorithm:
    """A way to convolve. All give the same dtype and memory format, so tuning changes neither.

    The public methods take the geometry and then their op's arguments, of which they read the tensors.
    """

    def forward(self, sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        return self._run(self._forward, sizes, x, weight, bias)

    def input_grad(self, sizes: Geometry, upstream: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return self._run(self._input_grad, sizes, upstream, weight)

    def filter_grad(self, sizes: Geometry, upstream: Tensor, x: Tensor, *_: Any) -> Tensor:
        return self._run(self._filter_grad, sizes, upstream, x)

    def _run(self, step: Callable[..., Tensor], sizes: Geometry, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        dtype, wanted = library_dtype(a), memory_format(a, b)
        own = self._memory_format() or wanted
        with without_autocast(a):
            result = step(sizes, _converted(a, dtype, own), _converted(b, dtype, own), *rest)
        return _converted(result, a.dtype, wanted)

    def _memory_format(self) -> torch.memory_format | None:
        """Return the memory format that it works in, or None for that of the operands."""
        raise NotImplementedError

    def _forward(self, sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _input_grad(self, sizes: Geometry, upstream: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def _filter_grad(self, sizes: Geometry, upstream: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError


def _converted(tensor: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    if tensor.dtype is dtype:
        return tensor.contiguous(memory_format=layout)
    return tensor.to(dtype, memory_format=layout)


@dataclass(frozen=True)
class Vendor(Algorithm):
    """PyTorch's convolution, which is cuDNN's on a GPU and mostly oneDNN's on a CPU."""

    layout: str | None = None

    def _memory_format(self) -> torch.memory_format | None:
        return None if self.layout is None else LAYOUTS[self.layout]

    def _forward(self, sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(x.dtype).contiguous()
        return functional.conv2d(x, weight, bias, *sizes.window)

    def _input_grad(self, sizes: Geometry, upstream: Tensor, weight: Tensor) -> Tensor:
        return self._backward(sizes, upstream, _unread(sizes.x, upstream, weight), weight, 0)

    def _filter_grad(self, sizes: Geometry, upstream: Tensor, x: Tensor) -> Tensor:
        return self._backward(sizes, upstream, x, _unread(sizes.weight, upstream, x), 1)

    def _backward(self, sizes: Geometry, upstream: Tensor, x: Tensor, weight: Tensor, which: int) -> Tensor:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward.default(
            upstream, x, weight, None, *sizes.window[:3], False, (0, 0), sizes.groups, wanted
        )[which]


def _unread(shape: tuple[int, ...], like: Tensor, other: Tensor) -> Tensor:
    """Make the empty tensor from which the library takes a gradient's sizes and memory format."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like, other))


@dataclass(frozen=True)
class Im2col(Algorithm):
    """Each position of the filter becomes a column, and the convolution one matrix product for each group."""

    def _memory_format(self) -> torch.memory_format:
        return torch.contiguous_format

    def _forward(self, sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = x.new_empty(sizes.result)  # a view of the product could not be changed in place later
        columns = _patches(sizes, x).flatten(5).flatten(2, 4)
        torch.matmul(_filters(sizes, weight), columns, out=_by_group(sizes, result))
        return result if bias is None else result.add_(bias[:, None, None])

    def _input_grad(self, sizes: Geometry, upstream: Tensor, weight: Tensor) -> Tensor:
        columns = _filters(sizes, weight).mT @ _by_group(sizes, upstream)
        if sizes.weight[2:] == sizes.stride == (1, 1) and sizes.padding == (0, 0):
            return columns.view(sizes.x)
        # Patches overlap, so they are added up in float32.
        window: Any = (sizes.weight[2:], sizes.dilation, sizes.padding, sizes.stride)
        return functional.fold(columns.flatten(1, 2).float(), sizes.x[2:], *window)  # type: ignore[arg-type]

    def _filter_grad(self, sizes: Geometry, upstream: Tensor, x: Tensor) -> Tensor:
        # The batch joins the positions, so that one product holds the whole sum.
        columns = _patches(sizes, x).movedim(0, 4).flatten(4).flatten(1, 3)
        return (_by_group(sizes, upstream).movedim(0, 2).flatten(2) @ columns.mT).view(sizes.weight)


def _patches(sizes: Geometry, x: Tensor) -> Tensor:
    """A view of (batch, group, channel, filter row, filter column, result row, result column)."""
    if any(sizes.padding):
        x = functional.pad(x, (sizes.padding[1], sizes.padding[1], sizes.padding[0], sizes.padding[0]))
    for axis in range(2):
        reach = sizes.dilation[axis] * (sizes.weight[2 + axis] - 1) + 1
        x = x.unfold(2 + axis, reach, sizes.stride[axis])[..., :: sizes.dilation[axis]]
    return x.permute(0, 1, 4, 5, 2, 3).unflatten(1, (sizes.groups, -1))


def _filters(sizes: Geometry, weight: Tensor) -> Tensor:
    return weight.flatten(1).unflatten(0, (sizes.groups, -1))


def _by_group(sizes: Geometry, result: Tensor) -> Tensor:
    return result.flatten(2).unflatten(1, (sizes.groups, -1))
