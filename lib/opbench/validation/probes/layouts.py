"""The same values, laid out differently in memory. Each function gives None where it changes nothing."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opbench.targets.arguments import is_real

Layout = Callable[[Tensor], Tensor | None]


def _inside(tensor: Tensor, shape: list[int], view: Callable[[Tensor], Tensor]) -> Tensor:
    """`tensor` as a view of a larger one. A kernel that strays reads NaN, or a wrong but valid index."""
    count = math.prod(shape)
    if is_real(tensor) or not tensor.numel():
        around = tensor.new_full([count], math.nan if is_real(tensor) else 0)
    else:
        picks = (torch.arange(count, device=tensor.device) * 7 + 3) % tensor.numel()
        as_bytes = tensor.contiguous().reshape(-1).view(torch.uint8).view(tensor.numel(), -1)
        around = as_bytes[picks].reshape(-1).view(tensor.dtype)
    return view(around.view(shape)).copy_(tensor)


def _reordered(tensor: Tensor, order: list[int]) -> Tensor | None:
    result = tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])
    return None if result.is_contiguous() else result


def transposed(tensor: Tensor) -> Tensor | None:
    last = tensor.ndim - 1
    return _reordered(tensor, [*range(last - 1), last, last - 1]) if tensor.ndim >= 2 else None


def outer_transposed(tensor: Tensor) -> Tensor | None:
    """Two outer axes swapped, as in (batch, heads, seq, dim) viewed from (batch, seq, heads, dim)."""
    last = tensor.ndim - 1
    return _reordered(tensor, [*range(last - 2), last - 1, last - 2, last]) if tensor.ndim >= 3 else None


def channels_last(tensor: Tensor) -> Tensor | None:
    return _reordered(tensor, [0, *range(2, tensor.ndim), 1]) if tensor.ndim >= 4 else None


def stepped(tensor: Tensor) -> Tensor | None:
    if not tensor.ndim:
        return None
    return _inside(tensor, [*tensor.shape[:-1], 2 * tensor.shape[-1]], lambda t: t[..., ::2])


def outer_stepped(tensor: Tensor) -> Tensor | None:
    return (
        _inside(tensor, [2 * len(tensor), *tensor.shape[1:]], lambda t: t[::2]) if tensor.ndim >= 2 else None
    )


def padded_rows(extra: int) -> Layout:
    """The left part of a wider tensor, as q is of a fused qkv projection."""

    def layout(tensor: Tensor) -> Tensor | None:
        if tensor.ndim < 2:
            return None
        width = tensor.shape[-1]
        return _inside(tensor, [*tensor.shape[:-1], width + extra], lambda t: t[..., :width])

    return layout


def shifted(elements: int) -> Layout:
    """Contiguous, but starting this far into its storage, which also goes on past its end."""

    def layout(tensor: Tensor) -> Tensor:
        count = tensor.numel()
        return _inside(
            tensor, [elements + count + 64], lambda t: t[elements : elements + count].view(tensor.shape)
        )

    return layout


def expanded(axis: int) -> Layout:
    """Stride 0 along an axis. This alone changes the values."""

    def layout(tensor: Tensor) -> Tensor | None:
        # A long sum of one repeated value drifts further than the allowance for summation order.
        if tensor.ndim < (1 if axis == 0 else 2) or not 1 < tensor.shape[axis] <= 256:
            return None
        return tensor.narrow(axis, 0, 1).clone().expand(tensor.shape)

    return layout


def scalar_expanded(tensor: Tensor) -> Tensor:
    """What `(1.5 * output.sum()).backward()` sends."""
    return tensor.new_full((), 1.5).expand(tensor.shape)


def laid_out(layout: Layout, tensor: Tensor) -> Tensor:
    """`tensor` in this layout, or itself where the layout does not apply."""
    result = layout(tensor) if tensor.layout == torch.strided else None
    return tensor if result is None else result


LAYOUTS: dict[str, dict[str, Layout]] = {
    "transposed": {
        "transposed": transposed,
        "with its outer axes transposed": outer_transposed,
        "channels-last": channels_last,
    },
    "stepped": {
        "stepped along its last axis": stepped,
        "stepped along its first axis": outer_stepped,
        "with padded rows": padded_rows(64),
    },
    "offset": {"at a storage offset": shifted(128)},
    "misaligned": {"misaligned by one element": shifted(1), "with misaligned rows": padded_rows(1)},
    "expanded": {"expanded along its first axis": expanded(0), "expanded along its last axis": expanded(-1)},
}
