"""LayerNorm: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Size, Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import widened
from opbench.ops.common.backends import register_backends
from opbench.ops.common.batching import aligned, fold_rows, sample_shape
from opbench.ops.norms import layernorm_fused, norm_fused, rmsnorm_op


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 256, float32_weight: bool = False
) -> tuple[Tensor, Tensor, Tensor, float]:
    x, weight, _ = rmsnorm_op.inputs(dtype, device, rows, cols, float32_weight)
    return x, weight, torch.randn_like(weight), 1e-5


def flops(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> int:
    return 7 * x.numel()


def bytes_moved(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> int:
    return 2 * x.nbytes + weight.nbytes + (0 if bias is None else bias.nbytes)


@op(
    inputs=inputs,
    variants={"float32_weight": [False, True]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="layernorm",
)
def layernorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Give the last dimension of `x` mean 0 and variance 1, scale it by `weight` and add `bias`.

    The result has the dtype of `x`.
    """
    _require_matching(x.shape, weight.shape, weight.shape if bias is None else bias.shape)
    wide = widened(x)
    centered = wide - wide.mean(-1, keepdim=True)
    result = centered * torch.rsqrt(centered.square().mean(-1, keepdim=True) + eps) * widened(weight)
    return (result if bias is None else result + widened(bias)).to(x.dtype)


def _require_matching(x: Size, weight: Size, bias: Size) -> None:
    if len(x) == 0 or weight != x[-1:] or bias != weight:
        raise ValueError(
            f"weight {tuple(weight)} and bias {tuple(bias)} must match the last dimension of x {tuple(x)}"
        )


@layernorm.register_batch_rule
def _batched(
    info: Any, in_dims: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, int]:
    x_dim, weight_dim, bias_dim, _ = in_dims
    shape, weights = sample_shape(x, x_dim), sample_shape(weight, weight_dim)
    _require_matching(shape, weights, weights if bias is None else sample_shape(bias, bias_dim))
    rows = x if x_dim is None else fold_rows(x.movedim(x_dim, 0))
    if weight_dim is None and bias_dim is None:
        return layernorm(rows, weight, bias, eps).reshape(info.batch_size, *shape), 0
    # The kernels take one weight and bias. So normalise in float32, and apply them before the one rounding.
    wide = widened(rows)
    normed = layernorm(wide, wide.new_ones(shape[-1]), None, eps)
    normed = normed if x_dim is None else normed.reshape(info.batch_size, *shape)
    result = normed * widened(aligned(weight, weight_dim, shape))
    return (result if bias is None else result + widened(aligned(bias, bias_dim, shape))).to(x.dtype), 0


register_backends(
    layernorm, norm_fused.KERNELS, layernorm_fused.run, layernorm_fused.accepts, layernorm_fused.gradients
)
