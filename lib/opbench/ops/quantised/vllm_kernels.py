"""vLLM's quantisation kernels: what each is for, and what it needs. Nothing here imports vLLM."""

from dataclasses import dataclass

RELEASE = "0.27.1"  # whose source the adapters follow


@dataclass(frozen=True)
class VllmKernel:
    purpose: str
    lowest: int  # compute capability, as 75 for 7.5
    highest: int | None = None
    renamed: str | None = None  # its name in RELEASE, where that differs
    operators: tuple[str, ...] = ()  # of torch.ops._C, where they are not named as the function is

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


KERNELS = {
    "gptq_gemm": VllmKernel("float16 matmul with GPTQ weights (ExLlama)", 60),
    "gptq_marlin_gemm": VllmKernel("matmul with GPTQ weights repacked for Marlin", 75, renamed="marlin_gemm"),
    "awq_gemm": VllmKernel("float16 matmul with 4-bit AWQ weights", 75),
    "awq_marlin_gemm": VllmKernel("matmul with AWQ weights repacked for Marlin", 75, renamed="marlin_gemm"),
    "cutlass_scaled_mm": VllmKernel("scaled matmul in int8 (up to 9.0) or fp8 (from 8.9)", 75),
    "cutlass_w4a8_mm": VllmKernel("matmul of fp8 activations and 4-bit weights", 90, 90),
    "cutlass_encode_and_reorder_int4b": VllmKernel("repacks weights for cutlass_w4a8_mm", 90, 90),
    "cutlass_pack_scale_fp8": VllmKernel("repacks group scales for cutlass_w4a8_mm", 90, 90),
    "allspark_w8a16_gemm": VllmKernel("matmul with 8-bit weights, scaled per channel", 80, 89),
    "allspark_repack_weight": VllmKernel(
        "repacks weights for allspark_w8a16_gemm", 80, 89, operators=("rearrange_kn_weight_as_n32k16_order",)
    ),
    "scaled_fp8_quant": VllmKernel(
        "quantises to fp8, per tensor or per token",
        80,
        operators=(
            "static_scaled_fp8_quant",
            "dynamic_scaled_fp8_quant",
            "dynamic_per_token_scaled_fp8_quant",
        ),
    ),
}
