"""Fusion patterns of the built-in ops. Casts, the order of operands and synonyms need no entry."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench import ops
from opbench.dispatch import OpsProxy


def silu_times(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def sigmoid_gate_times(gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


def norm_by_rsqrt(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def norm_by_division(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / torch.sqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_then_norm(residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = residual + x
    return total, ops.rmsnorm(total, weight, eps)


def _alike(a: Any, b: Any) -> bool:
    """Whether both are tensors of one dtype and shape: the kernels neither broadcast nor promote."""
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype and a.shape == b.shape


def _is_norm(x: Any, weight: Any, eps: Any) -> bool:
    is_number = isinstance(eps, (int, float, torch.SymFloat))
    return is_number and isinstance(weight, Tensor) and x.ndim > 0 and weight.shape == x.shape[-1:]


def _is_added_norm(residual: Any, x: Any, weight: Any, eps: Any) -> bool:
    return _alike(residual, x) and _is_norm(x, weight, eps)


BUILT_IN: list[tuple[OpsProxy, Callable[..., Any], Callable[..., bool]]] = [
    (ops.silu_and_mul, silu_times, _alike),
    (ops.silu_and_mul, sigmoid_gate_times, _alike),
    (ops.rmsnorm, norm_by_rsqrt, _is_norm),
    (ops.rmsnorm, norm_by_division, _is_norm),
    (ops.add_rmsnorm, add_then_norm, _is_added_norm),
]
