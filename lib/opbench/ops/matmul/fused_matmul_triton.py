"""The matmul in Triton: a program accumulates one tile in float32, and applies the bias and activation."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common.gpu import ceil_div
from opbench.ops.common.layout import as_matrix
from opbench.ops.common.products import ACTIVATIONS
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch
from opbench.ops.matmul.tiles import default_tile

BAND = tl.constexpr(8)  # rows of tiles that run together, so that they find `b` in L2

_ACTIVATION_GRADIENTS: dict[str, Any] = {
    "relu": lambda upstream, x: torch.ops.aten.threshold_backward(upstream, x, 0),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda upstream, x: torch.ops.aten.gelu_backward(upstream, x, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # `maximum` would drop NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def matmul(  # type: ignore[no-untyped-def]
    a_ptr, b_ptr, bias_ptr, out_ptr, m, n, k, a_m_stride, a_k_stride, b_k_stride, b_n_stride,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    band_tiles = BAND * tl.cdiv(n, BLOCK_N)
    band_top = tl.program_id(0) // band_tiles * BAND
    band_height = tl.minimum(tl.cdiv(m, BLOCK_M) - band_top, BAND)
    place = tl.program_id(0) % band_tiles
    row = indices(band_top + place % band_height, BLOCK_M)[:, None]
    col = indices(place // band_height, BLOCK_N)[None, :]

    depth = tl.arange(0, BLOCK_K)
    a_tile = a_ptr + row * a_m_stride + depth[None, :].to(tl.int64) * a_k_stride
    b_tile = b_ptr + depth[:, None].to(tl.int64) * b_k_stride + col * b_n_stride
    a_step, b_step = tl.cast(a_k_stride, tl.int64) * BLOCK_K, tl.cast(b_k_stride, tl.int64) * BLOCK_K
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, k, BLOCK_K):
        inside = depth < k - done
        a = tl.load(a_tile, (row < m) & inside[None, :], other=0.0)
        b = tl.load(b_tile, inside[:, None] & (col < n), other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        a_tile += a_step
        b_tile += b_step

    if bias_ptr is not None:
        total += load_float32(bias_ptr + col, col < n)
    tl.store(out_ptr + row * n + col, activate(total, ACTIVATION), (row < m) & (col < n))


def run(
    config: Mapping[str, int], a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    out, a = a.new_empty(*a.shape[:-1], b.shape[1]), as_matrix(a)
    (m, k), n = a.shape, b.shape[1]
    tile = config or default_tile(m, n)
    if not out.numel():
        return out
    # Tensor cores take float32 only as TF32, so that follows PyTorch's switch for its own products.
    tf32 = a.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    launch(
        matmul,
        ceil_div(m, tile["block_m"]) * ceil_div(n, tile["block_n"]),
        *(a, b, None if bias is None else bias.contiguous(), out, m, n, k, *a.stride(), *b.stride()),
        ACTIVATION=activation,
        PRECISION="tf32" if tf32 else "ieee",
        BLOCK_M=tile["block_m"],
        BLOCK_N=tile["block_n"],
        BLOCK_K=tile["block_k"] * 2 // a.itemsize,
        num_warps=tile["warps"],
        num_stages=tile["stages"],
    )
    return out


def run_for_training(
    config: Mapping[str, int], ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, activation: str
) -> tuple[Any, ...]:
    """Apply the activation apart, and save its input, which the gradient needs."""
    affine = run(config, a, b, bias, "none")
    return ACTIVATIONS[activation](affine), (a, b, bias, activation, None if activation == "none" else affine)


def gradient(
    config: Mapping[str, int],
    upstream: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str,
    affine: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Go back through the activation, then take two more products by the same kernel."""
    if activation != "none":
        affine = run(config, a, b, bias, "none") if affine is None else affine
        upstream = _ACTIVATION_GRADIENTS[activation](upstream, affine)
    rows = as_matrix(upstream)
    return (
        run(config, upstream, b.T) if a.requires_grad else None,
        run(config, rows.T, as_matrix(a)).T if b.requires_grad else None,  # laid out as a weight's transpose
        rows.sum(0) if bias is not None and bias.requires_grad else None,
    )
