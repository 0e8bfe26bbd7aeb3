"""The sizes of a convolution: checked once, then shared by references, algorithms and tuning."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from opbench.dispatch.tuning.table import by_dimension

if TYPE_CHECKING:
    Pair = int | Sequence[int]  # one number, or one for the height and one for the width
else:
    # No operator's schema has that union, and with no schema, registering a batch rule would run the op.
    Pair = Sequence[int]
Shape = tuple[int, ...]


class Geometry(NamedTuple):
    x: Shape  # batch, channels, height, width
    weight: Shape  # filters, channels of a group, height, width
    result: Shape  # batch, filters, height, width
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def window(self) -> tuple[Any, Any, Any, int]:
        """Stride, padding, dilation and groups, as PyTorch's convolutions take them."""
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def flops(self) -> int:
        """The FLOPs of the convolution, or of either gradient."""
        return 2 * math.prod(self.result) * math.prod(self.weight[1:])

    def bytes_moved(self, *args: Any) -> int:
        """Count the bytes of a call. A stride wider than the filter leaves part of `x` unread."""
        axes = zip(self.x[2:], self.result[2:], self.weight[2:], strict=True)
        read = math.prod(self.x[:2]) * math.prod(min(size, places * taps) for size, places, taps in axes)
        elements = read + math.prod(self.weight) + math.prod(self.result)
        return elements * args[0].itemsize + sum(tensor.nbytes for tensor in tensors_among(args[2:]))

    def bucket(self, first: Tensor, second: Tensor) -> str:
        """Name the tuning bucket by the sizes, the memory format and the window, however that was spelt."""
        kernel, stride, dilation = (f"{a}x{b}" for a, b in (self.weight[2:], self.stride, self.dilation))
        layout = "nhwc" if memory_format(first, second) is torch.channels_last else "nchw"
        return (
            f"{by_dimension(first)} {by_dimension(second)} {layout} "
            f"kernel={kernel} stride={stride} dilation={dilation} groups={self.groups}"
        )


def geometry(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Geometry:
    """Check the shapes and the window, and work out the result's shape. ValueError says what is wrong."""
    x, weight = tuple(x), tuple(weight)
    if len(x) != 4 or len(weight) != 4:
        raise ValueError(
            f"x {x} and weight {weight} must be (batch, channels, height, width) "
            "and (filters, channels / groups, height, width)"
        )
    stride, padding = pair("stride", stride, 1), pair("padding", padding, 0)
    dilation = pair("dilation", dilation, 1)
    require_groups(groups)
    if any(size < 1 for size in (*x[1:], *weight)):
        raise ValueError(f"only the batch may be empty, in x {x} and weight {weight}")
    if x[1] != weight[1] * groups or weight[0] % groups:
        raise ValueError(
            f"with groups={groups}, weight {weight} needs {weight[1] * groups} channels in x {x}, "
            f"and a multiple of {groups} filters"
        )
    room = [x[2 + i] + 2 * padding[i] - dilation[i] * (weight[2 + i] - 1) - 1 for i in range(2)]
    if room[0] < 0 or room[1] < 0:
        raise ValueError(
            f"a {weight[2:]} filter with dilation {dilation} does not fit {x[2:]} with padding {padding}"
        )
    result = (x[0], weight[0], room[0] // stride[0] + 1, room[1] // stride[1] + 1)
    return Geometry(x, weight, result, stride, padding, dilation, groups)


def pair(name: str, value: Pair, least: int) -> Shape:
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2 or not all(_is_whole(each) and each >= least for each in both):
        raise ValueError(f"{name} must be a whole number from {least} up, or a pair of them, not {value!r}")
    return both


def require_groups(groups: int) -> None:
    if not _is_whole(groups) or groups < 1:
        raise ValueError(f"groups must be a whole number from 1 up, not {groups!r}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def require_bias(bias: Sequence[int] | None, sizes: Geometry) -> None:
    if bias is not None and tuple(bias) != sizes.weight[:1]:
        raise ValueError(f"bias {tuple(bias)} needs one element for each of the {sizes.weight[0]} filters")


def require_broadcast(name: str, shape: Sequence[int], sizes: Geometry) -> None:
    pairs = zip(shape[::-1], sizes.result[::-1], strict=False)
    if len(shape) > 4 or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"{name} {tuple(shape)} does not broadcast to the result {sizes.result}")


def memory_format(*tensors: Tensor) -> torch.memory_format:
    """Return the result's memory format: as in PyTorch, channels-last if either operand is."""
    last = any(not t.is_contiguous() and t.is_contiguous(memory_format=torch.channels_last) for t in tensors)
    return torch.channels_last if last else torch.contiguous_format


def tensors_among(args: Sequence[Any]) -> list[Tensor]:
    """Return the tensors among the arguments, and in their lists."""
    values = [value for arg in args for value in (arg if isinstance(arg, (list, tuple)) else [arg])]
    return [value for value in values if isinstance(value, Tensor)]


def measured_by(measure: Callable[..., Geometry]) -> dict[str, Any]:
    """An op's cost model and tuning bucket, as options of `op`. `measure` takes the op's arguments."""
    return {
        "flops": lambda *args: measure(*args).flops,
        "bytes_moved": lambda *args: measure(*args).bytes_moved(*args),
        "bucket": lambda *args: measure(*args).bucket(*args[:2]),
    }
