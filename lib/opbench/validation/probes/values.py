"""Hard values, made from the factory's own. Each function takes and gives a floating-point tensor."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Transform = Callable[[Tensor], Tensor]


def _for_dtype(tensor: Tensor, wide: float, float16: float) -> float:
    return float16 if tensor.dtype == torch.float16 else wide


def _in_range(values: Tensor, like: Tensor) -> Tensor:
    """`values` in the dtype of `like`: nothing overflows, and masks that were infinite stay so."""
    largest = torch.finfo(like.dtype).max
    return torch.where(like.isfinite(), values.clamp(-largest, largest).to(like.dtype), like)


def scaled(wide: float, float16: float | None = None) -> Transform:
    return lambda t: _in_range(t.double() * _for_dtype(t, wide, float16 or wide), t)


def shifted(sign: int) -> Transform:
    """A mean as large as the dtype can hold beside a spread of 1. Below -104, `exp` underflows."""
    means = {torch.bfloat16: 120.0, torch.float16: 250.0}
    return lambda t: moved(sign * means.get(t.dtype, 1000.0), t)


def moved(by: float, tensor: Tensor) -> Tensor:
    return _in_range(tensor.double() + by, tensor)


def _rows(tensor: Tensor) -> Tensor:
    """A copy as a matrix whose rows run along the last axis."""
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1).clone()


def outliers(tensor: Tensor) -> Tensor:
    """One element a row is far above the rest: first, last and between in turn."""
    rows = _rows(tensor).double()
    index = torch.arange(len(rows), device=rows.device)
    rows[index, (index % 3) * (rows.shape[1] - 1) // 2] = 120 * rows.abs().nan_to_num(0, 0, 0).mean()
    return _in_range(rows.view(tensor.shape), tensor)


def zero_rows(tensor: Tensor) -> Tensor:
    rows = _rows(tensor)
    (rows if tensor.ndim > 1 else rows[0])[::3] = 0
    return rows.view(tensor.shape)


def coarse(tensor: Tensor) -> Tensor:
    """Multiples of a half: repeated values, and exact ties for rounding."""
    return _in_range((tensor.double() * 2).round() / 2, tensor)


def repeated_extremes(tensor: Tensor) -> Tensor:
    """Each row's maximum and minimum stand at both ends as well, and the last row repeats the first."""
    rows = _rows(tensor)
    low, high = rows.aminmax(dim=1, keepdim=True)
    rows[:, :2], rows[:, -2:] = low, low
    rows[:, 1:2], rows[:, -1:] = high, high
    rows[-1] = rows[0]
    return rows.view(tensor.shape)


def masked(tensor: Tensor) -> Tensor:
    """-inf over most of a row's start, most of its end, every other element, or none. Never a whole row."""
    rows = _rows(tensor)
    most = rows.shape[1] - max(1, rows.shape[1] // 16)
    rows[0::4, :most] = -math.inf
    rows[1::4, rows.shape[1] - most :] = -math.inf
    rows[2::4, 1::2] = -math.inf
    return rows.view(tensor.shape)


def masked_row(tensor: Tensor) -> Tensor:
    """-inf over the whole first row. Outside the domain, unless the reference provides for it."""
    rows = _rows(tensor)
    rows[0] = -math.inf
    return rows.view(tensor.shape)


def nan_at(share: float) -> Transform:
    """One NaN, this far through the elements."""

    def change(tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1).clone()
        flat[int(share * (len(flat) - 1))] = math.nan
        return flat.view(tensor.shape)

    return change


VALUES: dict[str, dict[str, Transform]] = {
    "tiny": {"scaled by 1e-3": scaled(1e-3), "scaled to near zero": scaled(1e-12, 1e-4)},
    "large": {"scaled by 8": scaled(8), "with an outlier in each row": outliers},
    "huge": {"scaled by 200": scaled(200), "scaled to the thousands or more": scaled(1e5, 3e3)},
    "large_mean": {"given a large mean": shifted(1), "given a large negative mean": shifted(-1)},
    "zeros": {"with zero rows": zero_rows, "all zero": torch.zeros_like},
    "ties": {"rounded to halves": coarse, "with repeated extremes": repeated_extremes},
    "masked": {"masked with -inf": masked, "with a whole row of -inf": masked_row},
    "nan": {"with a NaN first": nan_at(0), "with a NaN inside": nan_at(0.42), "with a NaN last": nan_at(1)},
}
