"""Full-precision operands for the input factories."""

import torch
from torch import Tensor

from opbench.ops.common.arguments import require_floating, require_sizes

_BAND = 32  # rows of a weight that share a spread: the smallest usual group


def activations(dtype: torch.dtype, device: str, rows: int, cols: int) -> Tensor:
    """Draw rows that differ in magnitude, so that a scale taken from the wrong row shows."""
    require_floating(dtype)
    require_sizes(rows=rows, cols=cols)
    return (torch.randn(rows, cols, device=device) * _spreads(rows, 1, device)).to(dtype)


def layer(dtype: torch.dtype, device: str, m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    """An input and a weight. Each group has its own spread and mean, and so its own scale and zero point."""
    require_sizes(m=m, n=n, k=k)
    x, bands = activations(dtype, device, m, k), -(-k // _BAND)
    weight = torch.randn(bands, _BAND, n, device=device) + torch.randn(bands, 1, n, device=device) / 2
    weight *= _spreads(bands, n, device)[:, None] * _spreads(1, n, device) * max(k, 1) ** -0.5
    return x, weight.flatten(0, 1)[:k].to(dtype)


def _spreads(rows: int, cols: int, device: str) -> Tensor:
    return torch.empty(rows, cols, device=device).uniform_(-1, 1).exp2()
