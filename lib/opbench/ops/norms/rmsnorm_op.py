"""RMSNorm: the op, its inputs and its backends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.backends import register_backends, register_liger, register_native, too_wide_for_liger
from opbench.ops.common.batching import aligned, batch_first, fold_rows, sample_shape
from opbench.ops.norms import norm_host
from opbench.ops.norms.norm_host import Kernels


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 256, float32_weight: bool = False
) -> tuple[Tensor, Tensor, float]:
    require_floating(dtype)
    require_sizes(rows=rows, cols=cols)
    x = torch.randn(rows, cols, dtype=dtype, device=device)
    weight_dtype = torch.promote_types(dtype, torch.float32) if float32_weight else dtype
    return x, (1 + 0.5 * torch.randn(cols, device=device)).to(weight_dtype), 1e-6


def flops(x: Tensor, weight: Tensor, eps: float = 1e-6) -> int:
    return 4 * x.numel()


def bytes_moved(x: Tensor, weight: Tensor, eps: float = 1e-6) -> int:
    return 2 * x.nbytes + weight.nbytes


def from_torch(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor, float] | None:
    """Turn the arguments of `F.rms_norm` into the op's, or return None for a call that it cannot take."""
    if weight is None or weight.dtype != input.dtype or not input.is_floating_point() or weight.ndim != 1:
        return None
    if not tuple(normalized_shape) == tuple(weight.shape) == tuple(input.shape[-1:]):
        return None
    return (
        input,
        weight,
        torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps,
    )


@op(
    inputs=inputs,
    variants={"float32_weight": [False, True]},
    flops=flops,
    bytes_moved=bytes_moved,
    replaces=dict.fromkeys(
        (functional.rms_norm, torch.rms_norm, torch.ops.aten.rms_norm.default), from_torch
    ),
    external_accel="rmsnorm",
)
def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Divide the last dimension of `x` by its root mean square, and scale it by `weight`.

    The result has the dtype of `x`.
    """
    _require_matching(x.shape, weight.shape)
    wide = widened(x)
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (wide * scale * widened(weight)).to(x.dtype)


def _require_matching(x: Size, weight: Size) -> None:
    if len(x) == 0 or weight != x[-1:]:
        raise ValueError(f"weight {tuple(weight)} must match the last dimension of x {tuple(x)}")


@rmsnorm.register_batch_rule
def _batched(info: Any, in_dims: Any, x: Tensor, weight: Tensor, eps: Any) -> tuple[Tensor, int]:
    return norm_of_batch(rmsnorm, info.batch_size, in_dims, x, weight, eps), 0


def norm_of_batch(
    norm: Callable[..., Tensor], size: int, in_dims: Any, x: Tensor, weight: Tensor, eps: Any
) -> Tensor:
    """Normalise a vmap's batch with one call of `norm`. The result has the batch first."""
    x_dim, weight_dim, eps_dim = in_dims
    shape = sample_shape(x, x_dim)
    _require_matching(shape, sample_shape(weight, weight_dim))
    if isinstance(eps, Tensor):  # no kernel takes it, and it broadcasts against unfolded rows
        rows, eps = batch_first(x, x_dim, size), aligned(eps, eps_dim, shape)
    else:
        rows = x if x_dim is None else fold_rows(x.movedim(x_dim, 0))
    if weight_dim is None:
        return norm(rows, weight, eps).reshape(size, *shape)
    # The kernels take one weight. So normalise in float32, and scale before the one rounding.
    wide = widened(rows)
    normed = norm(wide, wide.new_ones(shape[-1]), eps)
    normed = normed if x_dim is None else normed.reshape(size, *shape)
    return (normed * widened(aligned(weight, weight_dim, shape))).to(x.dtype)


def _run(kernels: Kernels, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return norm_host.run(kernels, x, weight, None, eps, False)


def _gradient(kernels: Kernels, upstream: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Any, ...]:
    return norm_host.gradient(kernels, upstream, x, weight, None, eps, False)[:3]


def _native(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


_LIGER_CALLS = {"LigerRMSNormFunction": "X W eps offset casting_mode in_place"}


def _liger(liger: Any, x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return liger.LigerRMSNormFunction.apply(x, weight, float(eps), 0.0, norm_host.LIGER_ROUNDS_ONCE, False)


register_backends(rmsnorm, "norm", _run, norm_host.accepts, _gradient)
register_liger(rmsnorm, _liger, norm_host.accepts, too_wide_for_liger, calls=_LIGER_CALLS)
register_native(rmsnorm, _native, norm_host.accepts)
