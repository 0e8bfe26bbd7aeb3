"""vLLM's quantisation kernels: what each is for and needs, and how it is called. This imports no vLLM."""

from dataclasses import dataclass

RELEASES = "0.27 to 0.36"  # whose source the adapters follow
WRAPPERS = "vllm._custom_ops"
UINT4 = "vllm.scalar_type:scalar_types.uint4"  # unsigned, with zero points
_MARLIN_UTILS = "vllm.model_executor.layers.quantization.utils.marlin_utils"


@dataclass(frozen=True)
class Call:
    """How the adapters call one of vLLM's functions."""

    keywords: str
    dropped: str = ""  # further keywords, which later releases lack. They are only given values for "unused"
    operators: tuple[str, ...] | None = None  # of torch.ops._C behind it. None: the one of its own name
    module: str = WRAPPERS
    constant: str = ""  # of vLLM's own that it is given, as "module:name"


CALLS = {
    "gptq_gemm": Call("a b_q_weight b_gptq_qzeros b_gptq_scales use_exllama use_v2_format bit", "b_g_idx"),
    "gptq_shuffle": Call("q_weight bit", "q_perm"),
    "awq_gemm": Call("input qweight scales qzeros split_k_iters"),
    "awq_dequantize": Call("qweight scales zeros split_k_iters thx thy"),
    "marlin_gemm": Call(
        "a c b_q_weight b_bias b_scales global_scale b_zeros workspace b_q_type size_m size_n size_k "
        "use_fp32_reduce",
        "a_scales g_idx perm",
        constant=UINT4,
    ),
    "gptq_marlin_repack": Call("b_q_weight size_k size_n num_bits", "perm"),
    "awq_marlin_repack": Call("b_q_weight size_k size_n num_bits"),
    "marlin_permute_scales": Call("s size_k size_n group_size", operators=(), module=_MARLIN_UTILS),
    "marlin_zero_points": Call("zp size_k size_n num_bits", operators=(), module=_MARLIN_UTILS),
    "cutlass_scaled_mm": Call("a b scale_a scale_b out_dtype bias"),
    "cutlass_w4a8_mm": Call("a b_q b_group_scales b_group_size b_channel_scales a_token_scales"),
    "cutlass_encode_and_reorder_int4b": Call("b"),
    "cutlass_pack_scale_fp8": Call("scales"),
    "allspark_w8a16_gemm": Call(
        "a b_qweight b_scales b_qzeros n group_size sm_count sm_version CUBLAS_M_THRESHOLD has_zp "
        "n32k16_reorder"
    ),
    "allspark_repack_weight": Call("qweight scale", operators=("rearrange_kn_weight_as_n32k16_order",)),
    "scaled_fp8_quant": Call(
        "input scale use_per_token_if_dynamic",
        operators=(
            "static_scaled_fp8_quant",
            "dynamic_scaled_fp8_quant",
            "dynamic_per_token_scaled_fp8_quant",
        ),
    ),
}


@dataclass(frozen=True)
class VllmKernel:
    purpose: str
    calls: str  # its own function in CALLS, and then the others that its adapter needs
    lowest: int  # compute capability, as 75 for 7.5
    highest: int | None = None

    @property
    def hardware(self) -> str:
        span = " or later" if self.highest is None else f" to {self.highest / 10}"
        return (
            f"NVIDIA GPU, compute capability {self.lowest / 10}{'' if self.highest == self.lowest else span}"
        )

    def unsuited(self, capability: int) -> str | None:
        if self.lowest <= capability <= (self.highest or capability):
            return None
        return f"needs an {self.hardware}; this one has {capability / 10}"


_MARLIN = "marlin_gemm marlin_permute_scales marlin_zero_points"
KERNELS = {
    "gptq_gemm": VllmKernel("float16 matmul with GPTQ weights (ExLlama)", "gptq_gemm gptq_shuffle", 60),
    "gptq_marlin_gemm": VllmKernel(
        "matmul with GPTQ weights repacked for Marlin", f"{_MARLIN} gptq_marlin_repack", 75
    ),
    "awq_gemm": VllmKernel(
        "float16 matmul with 4-bit AWQ weights (awq_dequantize from 256 tokens)",
        "awq_gemm awq_dequantize",
        75,
    ),
    "awq_marlin_gemm": VllmKernel(
        "matmul with AWQ weights repacked for Marlin", f"{_MARLIN} awq_marlin_repack", 75
    ),
    "cutlass_scaled_mm": VllmKernel(
        "scaled matmul in int8 (up to 9.0) or fp8 (from 8.9)", "cutlass_scaled_mm", 75
    ),
    "cutlass_w4a8_mm": VllmKernel(
        "matmul of fp8 activations and 4-bit weights",
        "cutlass_w4a8_mm cutlass_encode_and_reorder_int4b cutlass_pack_scale_fp8",
        90,
        90,
    ),
    "cutlass_encode_and_reorder_int4b": VllmKernel(
        "repacks weights for cutlass_w4a8_mm", "cutlass_encode_and_reorder_int4b", 90, 90
    ),
    "cutlass_pack_scale_fp8": VllmKernel(
        "repacks group scales for cutlass_w4a8_mm", "cutlass_pack_scale_fp8", 90, 90
    ),
    "allspark_w8a16_gemm": VllmKernel(
        "matmul with 8-bit weights, scaled per channel", "allspark_w8a16_gemm allspark_repack_weight", 80, 89
    ),
    "allspark_repack_weight": VllmKernel(
        "repacks weights for allspark_w8a16_gemm", "allspark_repack_weight", 80, 89
    ),
    "scaled_fp8_quant": VllmKernel("quantises to fp8, per tensor or per token", "scaled_fp8_quant", 80),
}
