"""LayerNorm: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.ops.common.arguments import is_trained, unreadable, widened
from opbench.ops.common.backends import register_backends, register_liger, register_native, too_wide_for_liger
from opbench.ops.common.batching import aligned, fold_rows, sample_shape
from opbench.ops.norms import norm_host, rmsnorm_op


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


def _accepts(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> bool | str:
    if bias is not None:
        if reason := unreadable(weight, bias):
            return reason
        if bias.shape != weight.shape or bias.dtype is not weight.dtype:
            return "weight and bias must have the same shape and dtype"
    return norm_host.accepts(x, weight, eps)


def _native(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def _native_objection(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> str | None:
    if x.is_cpu and x.itemsize == 2 and is_trained(weight, bias):
        return "on the CPU, layer_norm adds up the gradients of weight and bias in 16 bits"
    if x.is_cuda and weight.dtype != x.dtype:
        return "on a GPU, layer_norm needs a weight of the dtype of x"
    return None


_LIGER_CALLS = {"LigerLayerNormFunction": "X W B eps"}


def _liger(liger: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    bias = torch.zeros_like(weight) if bias is None else bias
    return liger.LigerLayerNormFunction.apply(x, weight, bias, float(eps))


register_backends(layernorm, "norm", norm_host.run, _accepts, norm_host.gradient)
register_liger(layernorm, _liger, _accepts, too_wide_for_liger, calls=_LIGER_CALLS)
register_native(layernorm, _native, _accepts, _native_objection)
