"""`scaled_mm` by vLLM's `cutlass_scaled_mm`."""

from typing import Any

import torch
from torch import Tensor

from opbench.ops.common.layout import as_matrix
from opbench.ops.quantised import vllm_install
from opbench.ops.quantised.operands import may_overflow, require_scaled_mm, unfit
from opbench.ops.quantised.vllm_tensors import HALVES, dense, gpu_of

KERNEL = "cutlass_scaled_mm"


def accepts(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Any
) -> bool | str:
    if reason := unfit(require_scaled_mm, a, b, scale_a, scale_b, out_dtype, bias):
        return reason
    if out_dtype not in HALVES or (bias is not None and bias.dtype != out_dtype):
        return "cutlass_scaled_mm needs a float16 or bfloat16 result, and a bias of that dtype"
    if not a.numel() or not b.numel():
        return "vLLM takes no empty tensor"
    if b.shape[0] % 16 or b.shape[1] % 16:
        return "needs k and n in multiples of 16: on others vLLM runs a Triton kernel in place of CUTLASS"
    capability = gpu_of(a)[0]
    if capability >= 100 if a.dtype == torch.int8 else capability < 89:
        return f"cutlass_scaled_mm has no {a.dtype} kernel for compute capability {capability / 10}"
    return may_overflow(b) or vllm_install.cannot_call(KERNEL, capability) or True


def run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Any) -> Tensor:
    out = vllm_install.call(
        KERNEL,
        a=dense(as_matrix(a)),
        b=dense(b.T).T,
        scale_a=dense(scale_a.reshape(-1, 1).float()),
        scale_b=dense(scale_b.reshape(1, -1).float()),
        out_dtype=out_dtype,
        bias=None if bias is None else dense(bias),
    )
    return out.view(*a.shape[:-1], b.shape[1])
