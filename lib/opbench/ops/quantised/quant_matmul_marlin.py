"""`quant_matmul` by Marlin, which vLLM prefers for GPTQ and AWQ checkpoints. It takes bfloat16 too."""

from importlib import import_module
from typing import Any

from torch import Tensor

from opbench.ops.quantised.formats import PackedWeight, unpack
from opbench.ops.quantised.quant_matmul_vllm import Adapter, Adapters
from opbench.ops.quantised.vllm_install import wrappers
from opbench.ops.quantised.vllm_tensors import HALVES, dense, gpu_of, repacked

_UTILITIES = "vllm.model_executor.layers.quantization.utils.marlin_utils"
_GEMM = (
    "a c b_q_weight b_bias b_scales a_scales global_scale b_zeros g_idx perm workspace b_q_type "
    "size_m size_n size_k use_fp32_reduce"
)


def _for_marlin(packed: PackedWeight) -> dict[str, Any]:
    utilities, (k, n), qweight = import_module(_UTILITIES), packed.shape, dense(packed.qweight)
    sizes = {"size_k": k, "size_n": n}
    if packed.scheme == "awq":
        tiled = wrappers().awq_marlin_repack(b_q_weight=qweight, num_bits=4, **sizes)
    else:
        tiled = wrappers().gptq_marlin_repack(
            b_q_weight=qweight, perm=qweight.new_empty(0), num_bits=4, **sizes
        )
    return sizes | {
        "b_q_weight": tiled,
        "b_scales": utilities.marlin_permute_scales(dense(packed.scales), k, n, packed.group_size),
        "b_zeros": utilities.marlin_zero_points(unpack(packed)[1], packed.groups, n, 4),
        "b_q_type": import_module("vllm.scalar_type").scalar_types.uint4,  # unsigned, with zero points
        "workspace": qweight.new_zeros(gpu_of(qweight)[1]),  # a lock for each multiprocessor
    }


def _multiply(x: Tensor, packed: PackedWeight, x_scale: None) -> Tensor:
    unused = dict.fromkeys(("c", "b_bias", "a_scales", "global_scale", "g_idx", "perm"))
    weight = repacked(_for_marlin, packed)
    return wrappers().marlin_gemm(a=x, size_m=len(x), use_fp32_reduce=True, **weight, **unused)


def _adapter(calls: dict[str, str]) -> Adapter:
    return Adapter(
        _multiply,
        HALVES,
        lambda k, n, group: group in (32, 64, 128, k) and k % 128 == n % 64 == 0,
        "one group or groups of 32, 64 or 128 rows, k a multiple of 128 and n of 64",
        calls,
    )


BACKEND = Adapters(
    {
        "gptq": _adapter(
            {"gptq_marlin_gemm": _GEMM, "gptq_marlin_repack": "b_q_weight perm size_k size_n num_bits"}
        ),
        "awq": _adapter({"awq_marlin_gemm": _GEMM, "awq_marlin_repack": "b_q_weight size_k size_n num_bits"}),
    }
)
