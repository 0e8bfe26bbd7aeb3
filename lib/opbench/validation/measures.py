"""Sizes of errors. Tensors are read in chunks, so that comparing needs little memory beside them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opbench.validation.noise import ROUNDING_RMS, unit_roundoff

CHUNK = 1 << 18
GPU_CHUNK = 1 << 24


class Size(NamedTuple):
    rms: float
    peak: float

    def at_least(self, other: "Size") -> "Size":
        return Size(max(self.rms, other.rms), max(self.peak, other.peak))

    def times(self, factor: float) -> "Size":
        return Size(self.rms * factor, self.peak * factor)

    def over(self, other: "Size") -> float:
        return max(self.rms / other.rms, self.peak / other.peak)


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching flat pieces of tensors of one shape."""
    step = GPU_CHUNK if tensors[0].is_cuda else CHUNK
    flat = tuple(tensor.reshape(-1) for tensor in tensors)
    if (count := flat[0].numel()) > step:
        yield from zip(*(tensor.split(step) for tensor in flat), strict=True)
    elif count:
        yield flat


def size_of(values: Tensor, minus: Tensor | None = None, where: Tensor | None = None) -> Size:
    """RMS and largest magnitude of `values - minus`, counting elements outside `where` as zero."""
    squares = peak = 0.0
    given = [tensor for tensor in (values, minus, where) if tensor is not None]
    for piece, *others in chunks(*given):
        piece = piece.double()
        if minus is not None:
            piece = piece - others[0]
        if where is not None:
            piece = torch.where(others[-1], piece, 0.0)
        low, high = torch.aminmax(piece)
        top = max(-low.item(), high.item())
        if not math.isfinite(top):
            return Size(math.inf, math.inf)
        squares, peak = squares + torch.dot(piece, piece).item(), max(peak, top)
    return Size(math.sqrt(squares / max(values.numel(), 1)), peak)


def all_finite(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    return all(math.isfinite(bound.item()) for bound in torch.aminmax(tensor))


def one_rounding(magnitude: Size, dtype: torch.dtype) -> Size:
    """The error of rounding values of this magnitude to `dtype`."""
    limits, unit = torch.finfo(dtype), unit_roundoff(dtype)
    # GPUs may flush float32 subnormals to zero. float16's are in everyday use.
    least = limits.tiny * unit if dtype == torch.float16 else limits.tiny
    return Size(magnitude.rms * unit * ROUNDING_RMS, magnitude.peak * unit * 0.75).at_least(
        Size(least, least)
    )


class Bias(NamedTuple):
    ulps: float
    direction: str


BIAS_ELEMENTS = 1000
BIAS_ROWS = 128


def shows_bias(tensor: Tensor) -> bool:
    """Whether bias can be measured: in half precision, with many rows and columns, which share errors."""
    if tensor.element_size() != 2 or tensor.numel() < BIAS_ELEMENTS:
        return False
    tensor = tensor.squeeze()
    return tensor.ndim == 1 or (tensor.shape[-1] >= 16 and tensor.numel() // tensor.shape[-1] >= BIAS_ROWS)


def bias_of(actual: Tensor, reference: Tensor, oracle: Tensor) -> Bias | None:
    """The mean signed error in ulps, less what the reference shares. None with too few rounded elements."""
    limits = torch.finfo(actual.dtype)
    sums, count = torch.zeros(2, 2, dtype=torch.float64, device=actual.device), 0
    for got, usual, exact in chunks(actual, reference, oracle):
        exact = exact.double()
        rounded = (
            (exact.abs() >= limits.tiny) & (exact.abs() < limits.max) & (exact.to(actual.dtype) != exact)
        )
        ulp = torch.exp2(exact.abs().log2().floor()) * limits.eps
        count += int(rounded.sum())
        for row, values in enumerate((got, usual)):
            # Clipped, so that the few elements that cancel do not decide the mean.
            error = torch.where(rounded, (values - exact) / ulp, 0.0).nan_to_num_(0.0).clamp_(-2, 2)
            sums[row] += torch.stack([(error * exact.sign()).nansum(), error.sum()])
    if count < BIAS_ELEMENTS // 2:
        return None
    words = (("towards zero", "away from zero"), ("downwards", "upwards"))
    means = zip(*(sums / count).tolist(), words, strict=True)
    return max(Bias(min(abs(ours), abs(ours - theirs)), names[ours > 0]) for ours, theirs, names in means)
