"""Round-to-nearest quantisers. They fill the formats; the GPTQ and AWQ searches are not here."""

import torch
from torch import Tensor

from opbench.ops.common.arguments import widened
from opbench.ops.quantised.formats import (
    CODES,
    FP8,
    FP8_MAX,
    WITH_ZEROS,
    PackedWeight,
    pack,
    require_scheme,
    to_fp8,
)

GROUP_SIZE = 128
_LARGEST = {torch.int8: 127.0, FP8: FP8_MAX}
_SMALLEST_FP8 = 2.0**-9


def quantise(weight: Tensor, scheme: str, group_size: int | None = None) -> PackedWeight:
    """Pack a `(k, n)` weight, with scales of its dtype for each `group_size` rows.

    The default is 128 rows, and all of them for w8a16. As in GPTQ's settings, -1 means all.
    """
    require_scheme(scheme)
    _require_finite_matrix(weight)
    k, n = weight.shape
    if group_size is None:
        group_size = -1 if scheme == "w8a16" else GROUP_SIZE
    if type(group_size) is not int or (group_size != -1 and (group_size < 1 or k % group_size)):
        raise ValueError(f"group_size must be -1 or divide the weight's {k} rows, and is {group_size!r}")
    groups = 1 if group_size == -1 or k == 0 else k // group_size
    grouped = widened(weight.detach()).reshape(groups, k // groups, n)
    low, high = CODES[scheme]
    zeros = group_scales = None
    if scheme in WITH_ZEROS:
        below, above = _peak(-grouped, 1), _peak(grouped, 1)
        steps = scales = _usable((below + above) / high, weight.dtype)
        zeros = (below / scales).round().clamp(low, high).int()
    elif scheme == "w8a16":
        steps = scales = _usable(_peak(grouped.abs(), 1) / high, weight.dtype)
    else:
        steps = _peak(grouped.abs(), 1) / high
        # The largest group scale is 448 / 8, so that no code takes its product past fp8's range.
        scales = _usable(_peak(steps, 0)[None] * (-low / FP8_MAX), weight.dtype)
        group_scales = to_fp8((steps / scales).clamp(_SMALLEST_FP8, FP8_MAX / -low))
        steps = group_scales.float() * scales
    codes = (grouped / steps[:, None]).round()
    if zeros is not None:
        codes += zeros[:, None]
    return pack(scheme, codes.clamp(low, high).int().reshape(k, n), scales, zeros, group_scales)


def quantise_8bit(matrix: Tensor, dtype: torch.dtype, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """An operand of `scaled_mm` and its float32 scale: one in all, or shared along `dim`."""
    if dtype not in _LARGEST:
        raise ValueError(f"dtype must be torch.int8 or {FP8}, not {dtype!r}")
    _require_finite_matrix(matrix)
    wide = widened(matrix.detach())
    peak = _peak(wide.abs().flatten(), 0)[None] if dim is None else _peak(wide.abs(), dim).unsqueeze(dim)
    scale = _usable(peak / _LARGEST[dtype], torch.float32)
    return to_fp8(wide / scale) if dtype == FP8 else (wide / scale).round().to(dtype), scale


def _peak(values: Tensor, dim: int) -> Tensor:
    """The largest along `dim`, and at least 0, even of none."""
    return values.amax(dim).clamp(min=0) if values.shape[dim] else values.sum(dim)


def _usable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a scale up to a nonzero value of `dtype`. Rounded down, it would clip the largest value."""
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    nearest = scales.to(dtype)
    above = torch.nextafter(nearest, torch.full_like(nearest, torch.inf))
    return torch.where(nearest < scales, above, nearest).contiguous()


def _require_finite_matrix(matrix: Tensor) -> None:
    if matrix.ndim != 2 or not matrix.is_floating_point() or matrix.dtype.itemsize == 1:
        raise ValueError(f"needs a matrix of floats, not {tuple(matrix.shape)} of {matrix.dtype}")
    if not matrix.is_meta and not matrix.isfinite().all():
        raise ValueError("cannot quantise a matrix that holds NaN or infinity")
