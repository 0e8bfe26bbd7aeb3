"""The matmul with a packed weight: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.common.products import without_autocast
from opbench.ops.quantised import backends, quant_matmul_marlin, quant_matmul_vllm, samples
from opbench.ops.quantised.formats import FP8, SCHEMES, PackedWeight, dequantise
from opbench.ops.quantised.operands import require_quant_matmul, result_dtype, unfit
from opbench.ops.quantised.rounding import GROUP_SIZE, quantise, quantise_8bit
from opbench.tensors import total_bytes

SMALLEST_GROUP = 32


def inputs(
    dtype: torch.dtype, device: str, m: int = 8, n: int = 128, k: int = 256, scheme: str = "gptq"
) -> tuple[Any, ...]:
    return arguments(*samples.layer(dtype, device, m, n, k), scheme)


def arguments(x: Tensor, weight: Tensor, scheme: str) -> tuple[Any, ...]:
    """The op's arguments for `x @ weight`, with the largest usual group that divides the weight."""
    sizes = (size for size in (GROUP_SIZE, 64, SMALLEST_GROUP) if len(weight) % size == 0)
    packed = quantise(weight, scheme, -1 if scheme == "w8a16" else next(sizes, -1))
    if scheme != "w4a8":
        return x, *packed, None
    x, x_scale = quantise_8bit(x, FP8, 1)
    return x, *packed, x_scale


def flops(x: Tensor, qweight: Tensor, scales: Tensor, *rest: Any) -> int:
    return 2 * x.numel() * scales.shape[1]


def bytes_moved(x: Tensor, qweight: Tensor, scales: Tensor, *rest: Any) -> int:
    element = (scales if x.dtype == FP8 else x).element_size()
    return total_bytes((x, qweight, scales, *rest)) + x.shape[:-1].numel() * scales.shape[1] * element


@op(
    inputs=inputs,
    variants={"scheme": SCHEMES},
    dtypes=(torch.bfloat16, torch.float16),
    constants=("x", "scales", "x_scale"),
    flops=flops,
    bytes_moved=bytes_moved,
)
def quant_matmul(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None = None,
    group_scales: Tensor | None = None,
    scheme: str = "gptq",
    x_scale: Tensor | None = None,
) -> Tensor:
    """`x` (..., k) times the (k, n) weight that is packed by `scheme`: gptq, awq, w8a16 or w4a8.

    The result has the dtype of `x`. For w4a8, `x` is fp8 with `x_scale`, and it has that of `scales`.
    """
    packed = PackedWeight(qweight, scales, qzeros, group_scales, scheme)
    require_quant_matmul(x, packed, x_scale)
    weight, dtype = dequantise(packed), result_dtype(x, packed)
    wide = torch.promote_types(dtype, weight.dtype)
    with without_autocast(x):
        result = x.to(wide) @ weight.to(wide)
    if x_scale is not None:
        result = result * widened(x_scale.squeeze() if x_scale.numel() == 1 else x_scale)
    return result.to(dtype)


def _triton_accepts(x: Tensor, *rest: Any) -> bool | str:
    packed, x_scale = PackedWeight(*rest[:-1]), rest[-1]
    if reason := unfit(require_quant_matmul, x, packed, x_scale):
        return reason
    if packed.groups > 1 and (packed.group_size % SMALLEST_GROUP or not packed.group_size):
        return f"needs one group, or groups of a multiple of {SMALLEST_GROUP} rows, not {packed.group_size}"
    return backends.too_old_for_triton(x, fp8=packed.scheme == "w4a8") or True


backends.register_triton(quant_matmul, _triton_accepts)
register_torch_compile(quant_matmul)
for _name, _backend in (("vllm", quant_matmul_vllm.BACKEND), ("vllm_marlin", quant_matmul_marlin.BACKEND)):
    backends.register_vllm(quant_matmul, _backend.run, _backend.accepts, _backend.kernels, _name)
