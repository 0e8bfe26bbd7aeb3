"""A matrix product with its bias and activation: the op, its inputs and its backends."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.dispatch.tuning import table
from opbench.executors import Differentiable
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import is_trained, require_floating, require_sizes, widened
from opbench.ops.common.backends import load_kernels, register_native
from opbench.ops.common.batching import batch_first, sample_shape
from opbench.ops.common.products import (
    ACTIVATIONS,
    activation_named,
    library_dtype,
    objection,
    unlike,
    without_autocast,
)
from opbench.ops.matmul.tiles import CONFIGS

_FEW_ROWS = 4  # up to here, converting `b` to float32 takes longer than PyTorch's 16-bit product


def inputs(
    dtype: torch.dtype, device: str, m: int = 12, n: int = 40, k: int = 48, activation: str = "gelu"
) -> tuple[Tensor, Tensor, Tensor, str]:
    """`b` is the transpose of a contiguous matrix, as a linear layer's weight is."""
    require_floating(dtype)
    require_sizes(m=m, n=n, k=k)
    weight = (torch.randn(n, k, device=device) / math.sqrt(max(k, 1))).to(dtype)
    a, bias = torch.randn(m, k, dtype=dtype, device=device), torch.randn(n, dtype=dtype, device=device)
    return a, weight.T, bias, activation


def flops(a: Tensor, b: Tensor, *_: Any) -> int:
    return 2 * a.numel() * b.shape[1]


def bytes_moved(a: Tensor, b: Tensor, bias: Tensor | None = None, *_: Any) -> int:
    result = math.prod(a.shape[:-1]) * b.shape[1] * a.itemsize
    return a.nbytes + b.nbytes + (0 if bias is None else bias.nbytes) + result


def bucket(a: Tensor, b: Tensor, *_: Any) -> str:
    """Name the bucket by the product alone, which decides which kernel is fastest."""
    return table.contiguous(table.bucket((a, b), {}))


@op(
    inputs=inputs,
    variants={"activation": ["gelu", "none"]},
    flops=flops,
    bytes_moved=bytes_moved,
    bucket=bucket,
)
def fused_matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`activation(a @ b + bias)`, for `a` of `(..., k)`, `b` of `(k, n)` and `bias` of `(n,)`.

    The result has the dtype of `a`.
    """
    _require_matching(a.shape, b.shape, None if bias is None else bias.shape)
    with without_autocast(a):
        product = widened(a) @ widened(b)
        return activation_named(activation)(product if bias is None else product + widened(bias)).to(a.dtype)


def _require_matching(a: torch.Size, b: torch.Size, bias: torch.Size | None) -> None:
    if len(a) == 0 or len(b) != 2 or a[-1] != b[0]:
        raise ValueError(f"a {tuple(a)} and b {tuple(b)} must be (..., k) and (k, n)")
    if bias is not None and bias != b[1:]:
        raise ValueError(f"bias {tuple(bias)} must match the last dimension of b {tuple(b)}")


@fused_matmul.register_batch_rule
def _batched(info: Any, in_dims: Any, a: Tensor, b: Tensor, bias: Any, activation: str) -> tuple[Tensor, int]:
    size, (a_dim, b_dim, bias_dim, _) = info.batch_size, in_dims
    _require_matching(
        sample_shape(a, a_dim), sample_shape(b, b_dim), None if bias is None else sample_shape(bias, bias_dim)
    )
    if b_dim is None and bias_dim is None:
        return fused_matmul(a.movedim(a_dim, 0), b, bias, activation), 0
    b = batch_first(b, b_dim, size)
    bias = None if bias is None else batch_first(bias, bias_dim, size)
    if a_dim is None:  # the samples' matrices, side by side
        wide = fused_matmul(
            a, b.movedim(0, 1).flatten(1), None if bias is None else bias.flatten(), activation
        )
        return wide.unflatten(-1, (size, b.shape[2])), a.ndim - 1
    # The samples share nothing, and the kernels take one `b`.
    a = a.movedim(a_dim, 0)
    results = [fused_matmul(a[i], b[i], None if bias is None else bias[i], activation) for i in range(size)]
    return torch.stack(results) if results else a.new_empty(*a.shape[:-1], b.shape[2]), 0


def _accepts(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none") -> bool | str:
    return (
        unlike(a, b, bias)
        or objection(_require_matching, a.shape, b.shape, None if bias is None else bias.shape)
        or objection(activation_named, activation)
        or True
    )


@fused_matmul.register("vendor", checker=_accepts, static_checker=True)
def _by_library(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    dtype, wide = a.dtype, library_dtype(a)
    if wide is not dtype and not _is_decoding(a, b):
        a, b, bias = a.to(wide), b.to(wide), None if bias is None else bias.to(wide)
    with without_autocast(a):
        return ACTIVATIONS[activation](functional.linear(a, b.T, bias)).to(dtype)


def _is_decoding(a: Tensor, b: Tensor) -> bool:
    return a.numel() <= _FEW_ROWS * a.shape[-1] and b.stride(0) == 1 and not is_trained(a, b)


def _native(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return ACTIVATIONS[activation](functional.linear(a, b.T, bias))


def _load_triton(**config: int) -> Callable[..., Tensor]:
    kernels = load_kernels(f"{__package__}.fused_matmul_triton")
    return Differentiable(
        functools.partial(kernels.run, config),
        functools.partial(kernels.gradient, config),
        fused_matmul.__wrapped__,  # type: ignore[attr-defined]
        functools.partial(kernels.run_for_training, config),
    )


# An untuned tile can be far behind the vendor's library, so it serves only when pinned or tuned.
fused_matmul.register_lazy(
    "triton",
    _load_triton,
    checker=_accepts,
    static_checker=True,
    automatic=False,
    configs=CONFIGS,
    sources=[Path(__file__).parent, Path(__file__).parents[1] / "common"],
)
register_torch_compile(fused_matmul)
register_native(fused_matmul, _native, _accepts)
