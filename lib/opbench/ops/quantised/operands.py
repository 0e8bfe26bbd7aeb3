"""What the quantised ops ask of their arguments, for the references and the kernels alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.arguments import FLOATS, unreadable
from opbench.ops.quantised.formats import FP8, PackedWeight, require_layout

EIGHT_BIT = {"fp8": FP8, "int8": torch.int8}
MIN_SCALE = 1 / (448 * 512)  # of a dynamic fp8 scale, so that zeros quantise to zeros
_STORED = (*FLOATS, FP8, torch.int8, torch.int32)


def require_fp8_quant(x: Tensor, scale: Tensor | None, per_token: bool) -> None:
    _require_float("x", x)
    if x.ndim == 0:
        raise ValueError("x needs at least one dimension")
    if scale is not None:
        if per_token:
            raise ValueError("per_token computes the scales, so it cannot go with a given scale")
        _require_scale("scale", scale, None)


def require_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None
) -> None:
    if a.dtype != b.dtype or a.dtype not in (FP8, torch.int8):
        raise ValueError(f"a and b must both be torch.int8 or both {FP8}, not {a.dtype} and {b.dtype}")
    if a.ndim == 0 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a {tuple(a.shape)} and b {tuple(b.shape)} must be (..., k) and (k, n)")
    _require_scale("scale_a", scale_a, (*a.shape[:-1], 1))
    _require_scale("scale_b", scale_b, (1, b.shape[1]))
    if out_dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"out_dtype must be bfloat16, float16, float32 or float64, not {out_dtype!r}")
    if bias is not None:
        _require_float("bias", bias)
        if bias.shape != b.shape[1:]:
            raise ValueError(f"bias must be {tuple(b.shape[1:])}, not {tuple(bias.shape)}")


def require_quant_matmul(x: Tensor, packed: PackedWeight, x_scale: Tensor | None) -> None:
    require_layout(packed)
    if x.ndim == 0 or x.shape[-1] != packed.shape[0]:
        raise ValueError(f"x {tuple(x.shape)} does not match the {packed.scheme} weight {packed.shape}")
    if packed.scheme != "w4a8":
        _require_float("x", x)
        if x_scale is not None:
            raise ValueError(f"{packed.scheme} takes no x_scale")
    elif x.dtype != FP8 or x_scale is None:
        raise ValueError(f"w4a8 needs x in {FP8} and its x_scale, as scaled_fp8_quant gives them")
    else:
        _require_scale("x_scale", x_scale, (*x.shape[:-1], 1))


def result_dtype(x: Tensor, packed: PackedWeight) -> torch.dtype:
    return packed.scales.dtype if packed.scheme == "w4a8" else x.dtype


def unfit(require: Callable[..., None], *args: Any) -> str | None:
    """Why no kernel may take these arguments, or None."""
    parts = [part for arg in args for part in (arg if isinstance(arg, PackedWeight) else [arg])]
    if reason := unreadable(*(part for part in parts if isinstance(part, Tensor)), dtypes=_STORED):
        return reason
    try:
        require(*args)
    except ValueError as error:
        return str(error)
    return None


def may_overflow(b: Tensor) -> str | None:
    """Say so if the sum of int8 products, of up to 2^14 each, could overflow a tensor core's int32."""
    if b.dtype == torch.int8 and b.shape[0] >= 2**17:
        return f"a sum of {b.shape[0]} int8 products could overflow int32"
    return None


def capability(tensor: Tensor) -> int | None:
    """Return the compute capability of its GPU, as 90 for 9.0. None on the CPU."""
    if not tensor.is_cuda:
        return None
    major, minor = torch.cuda.get_device_capability(tensor.device)
    return 10 * major + minor


def _require_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, not {tensor.dtype}")


def _require_scale(name: str, scale: Tensor, per_channel: tuple[int, ...] | None) -> None:
    """Check a scale's shape. A bare vector is refused: on a square matrix it would fit the other axis too."""
    _require_float(name, scale)
    if scale.numel() != 1 and scale.shape != per_channel:
        other = f" or have the shape {per_channel}" if per_channel else ""
        raise ValueError(f"{name} must hold one number{other}, not {tuple(scale.shape)}")
