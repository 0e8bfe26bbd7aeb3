"""Declares the operators, as loading the real extension does. The wrappers do the arithmetic."""

import torch

OPERATORS = """gptq_gemm gptq_shuffle awq_gemm marlin_gemm gptq_marlin_repack awq_marlin_repack
cutlass_scaled_mm cutlass_w4a8_mm cutlass_encode_and_reorder_int4b cutlass_pack_scale_fp8 allspark_w8a16_gemm
rearrange_kn_weight_as_n32k16_order static_scaled_fp8_quant dynamic_scaled_fp8_quant
dynamic_per_token_scaled_fp8_quant"""

library = torch.library.Library("_C", "FRAGMENT")
for name in OPERATORS.split():
    library.define(f"{name}(Tensor a) -> Tensor")
    library.impl(name, torch.clone, "CUDA")
