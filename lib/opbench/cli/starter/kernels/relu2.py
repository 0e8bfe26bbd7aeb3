"""An example op. Copy this file for one of your own, and list it under `ops` in params/."""

import torch

import opbench


def inputs(dtype: torch.dtype, device: str, rows: int = 8, cols: int = 64) -> tuple[torch.Tensor]:
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


@opbench.op(inputs=inputs)
def relu2(x: torch.Tensor) -> torch.Tensor:
    """The reference: plain PyTorch, which also runs in float64."""
    return torch.relu(x) ** 2


@relu2.register("product")
def _(x: torch.Tensor) -> torch.Tensor:
    positive = torch.relu(x)
    return positive * positive
