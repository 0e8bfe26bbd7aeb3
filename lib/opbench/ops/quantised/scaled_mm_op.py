"""The matmul of two scaled 8-bit operands: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor

from opbench._compat import dispatcher, why_missing
from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.common.backends import register_native
from opbench.ops.common.layout import as_matrix
from opbench.ops.common.products import without_autocast
from opbench.ops.quantised import backends, samples, scaled_mm_vllm
from opbench.ops.quantised.formats import FP8
from opbench.ops.quantised.operands import EIGHT_BIT, may_overflow, require_scaled_mm, unfit
from opbench.ops.quantised.rounding import quantise_8bit
from opbench.tensors import total_bytes

SCALINGS = ("per_channel", "per_tensor")


def inputs(
    dtype: torch.dtype,
    device: str,
    m: int = 16,
    n: int = 64,
    k: int = 128,
    operands: str = "fp8",
    scaling: str = "per_channel",
) -> tuple[Any, ...]:
    """`dtype` is the result's. The per-channel variant has a bias too."""
    args = arguments(*samples.layer(dtype, device, m, n, k), operands, scaling)
    return *args, torch.randn(n, dtype=dtype, device=device) if scaling == "per_channel" else None


def arguments(x: Tensor, weight: Tensor, operands: str, scaling: str) -> tuple[Any, ...]:
    """The op's arguments for `x @ weight`. Tensor cores read 8-bit weights column by column."""
    if operands not in EIGHT_BIT or scaling not in SCALINGS:
        raise ValueError(f"operands must be fp8 or int8, and scaling {' or '.join(SCALINGS)}")
    per_channel = scaling == "per_channel"
    a, scale_a = quantise_8bit(x, EIGHT_BIT[operands], 1 if per_channel else None)
    b, scale_b = quantise_8bit(weight, EIGHT_BIT[operands], 0 if per_channel else None)
    return a, b.T.contiguous().T, scale_a, scale_b, x.dtype


def flops(a: Tensor, b: Tensor, *rest: Any) -> int:
    return 2 * a.numel() * b.shape[1]


def bytes_moved(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> int:
    result = a.shape[:-1].numel() * b.shape[1] * out_dtype.itemsize
    return total_bytes((a, b, scale_a, scale_b, bias)) + result


@op(
    inputs=inputs,
    variants={"operands": tuple(EIGHT_BIT), "scaling": SCALINGS},
    dtypes=(torch.bfloat16,),  # it decides little but the last rounding
    constants=("scale_a", "scale_b", "bias"),
    flops=flops,
    bytes_moved=bytes_moved,
)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, for `a` (..., k) and `b` (k, n), both int8 or both fp8.

    A scale is one number, or one for each row of `a` (..., 1) or column of `b` (1, n).
    """
    require_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)
    wide = torch.promote_types(out_dtype, torch.float32)
    with without_autocast(a):
        result = a.to(wide) @ b.to(wide)
    for scale in (scale_a, scale_b):
        result = result * widened(scale.squeeze() if scale.numel() == 1 or a.ndim == 1 else scale)
    return (result if bias is None else result + widened(bias)).to(out_dtype)


def _triton_accepts(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Any
) -> bool | str:
    if reason := unfit(require_scaled_mm, a, b, scale_a, scale_b, out_dtype, bias):
        return reason
    if out_dtype == torch.float64:
        return "needs float32, float16 or bfloat16, not torch.float64"
    return may_overflow(b) or backends.too_old_for_triton(a, fp8=a.dtype == FP8) or True


def _native(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Any
) -> Tensor:
    rows, columns = as_matrix(a).contiguous(), b.T.contiguous().T
    scale_a, scale_b = scale_a.reshape(-1, 1).float(), scale_b.reshape(1, -1).float()
    if a.dtype == torch.int8:
        result = dispatcher.int_mm(rows, columns) * scale_a * scale_b
        result = (result if bias is None else result + bias).to(out_dtype)
    else:
        if scale_a.numel() > 1 or scale_b.numel() > 1:  # both are per tensor, or neither is
            scale_a, scale_b = scale_a.expand(len(rows), 1), scale_b.expand(1, b.shape[1])
        bias = None if bias is None else bias.contiguous()
        result = dispatcher.scaled_mm(
            rows, columns, scale_a.contiguous(), scale_b.contiguous(), bias, out_dtype=out_dtype
        )
    return result.view(*a.shape[:-1], b.shape[1])


def _native_objection(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Any
) -> str | None:
    if reason := why_missing(dispatcher.int_mm if a.dtype == torch.int8 else dispatcher.scaled_mm):
        return reason
    if not (a.numel() and b.numel()):
        return "needs tensors that are not empty"
    if a.dtype == torch.int8:
        if a.is_cuda and (a.shape[:-1].numel() <= 16 or b.shape[0] % 8 or b.shape[1] % 8):
            return "on a GPU, _int_mm needs more than 16 rows, and k and n in multiples of 8"
        return None
    if bias is not None and (bias.dtype != out_dtype or out_dtype.itemsize > 2):
        return "_scaled_mm adds a bias only to a 16-bit result of the same dtype"
    if a.is_cuda and (b.shape[0] % 16 or b.shape[1] % 16):
        return "on a GPU, _scaled_mm needs k and n in multiples of 16"
    if a.is_cuda and scale_a.numel() * scale_b.numel() > 1 and out_dtype != torch.bfloat16:
        return "on a GPU, _scaled_mm with a scale for each row needs a bfloat16 result"
    return None


backends.register_triton(scaled_mm, _triton_accepts)
register_torch_compile(scaled_mm)
backends.register_vllm(scaled_mm, scaled_mm_vllm.run, scaled_mm_vllm.accepts, [scaled_mm_vllm.KERNEL])
register_native(scaled_mm, _native, _triton_accepts, _native_objection, backward=False)
