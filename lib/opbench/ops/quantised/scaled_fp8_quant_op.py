"""Quantisation to fp8: the op, its inputs and its backends."""

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.quantised import backends, operands, samples, scaled_fp8_quant_vllm
from opbench.ops.quantised.formats import FP8, FP8_MAX, rounded_to_odd, to_fp8

SCALINGS = ("per_token", "per_tensor", "static")


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, cols: int = 128, scaling: str = "per_token"
) -> tuple[Tensor, Tensor | None, bool]:
    if scaling not in SCALINGS:
        raise ValueError(f"scaling must be one of {', '.join(SCALINGS)}, not {scaling!r}")
    x = samples.activations(dtype, device, rows, cols)
    # Small enough that the largest values saturate.
    scale = (2 + torch.rand(1, device=device)) / FP8_MAX if scaling == "static" else None
    return x, scale, scaling == "per_token"


def flops(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> int:
    return (2 if scale is None else 1) * x.numel()


def bytes_moved(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> int:
    return x.nbytes + x.numel() + 4 * (x.shape[:-1].numel() if per_token else 1)


@op(
    inputs=inputs,
    variants={"scaling": SCALINGS},
    dtypes=(torch.bfloat16,),  # it decides only what is loaded
    pinned="scale",
    constants=("x", "scale"),
    flops=flops,
    bytes_moved=bytes_moved,
)
def scaled_fp8_quant(
    x: Tensor, scale: Tensor | None = None, per_token: bool = False
) -> tuple[Tensor, Tensor]:
    """`x / scale` in float8_e4m3fn, saturating, and the float32 scale.

    Without a `scale`, the largest magnitude maps to 448: that of `x`, or with `per_token` of each row.
    """
    operands.require_fp8_quant(x, scale, per_token)
    wide = widened(x.detach())
    if scale is None:
        sizes = wide.abs() if per_token else wide.abs().flatten()
        peak = sizes.amax(-1, keepdim=True) if sizes.shape[-1] else sizes.sum(-1, keepdim=True)
        scale = (peak / FP8_MAX).clamp(min=operands.MIN_SCALE)
    else:
        scale = widened(scale.detach()).reshape(1).clone()
    scaled = wide / scale
    if torch.compiler.is_compiling() and scaled.is_cuda and scaled.dtype is torch.float32:
        scaled = rounded_to_odd(scaled)  # Inductor's cast is Triton's
    return to_fp8(scaled), scale


def _triton_accepts(x: Tensor, scale: Tensor | None = None, per_token: bool = False) -> bool | str:
    reason = operands.unfit(operands.require_fp8_quant, x, scale, per_token)
    return reason or backends.too_old_for_triton(x, fp8=True) or True


backends.register_triton(scaled_fp8_quant, _triton_accepts)
register_torch_compile(scaled_fp8_quant, result_dtypes=[FP8])
backends.register_vllm(
    scaled_fp8_quant,
    scaled_fp8_quant_vllm.run,
    scaled_fp8_quant_vllm.accepts,
    [scaled_fp8_quant_vllm.KERNEL],
    deviations=scaled_fp8_quant_vllm.DEVIATIONS,
)
