"""`quant_matmul` by Marlin, which vLLM prefers for GPTQ and AWQ checkpoints. It takes bfloat16 too."""

from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from opbench.ops.quantised.formats import PackedWeight, unpack
from opbench.ops.quantised.quant_matmul_vllm import Adapter, Adapters
from opbench.ops.quantised.vllm_install import call
from opbench.ops.quantised.vllm_kernels import UINT4
from opbench.ops.quantised.vllm_tensors import HALVES, dense, gpu_of, repacked


def _for_marlin(packed: PackedWeight) -> dict[str, Any]:
    (k, n), qweight = packed.shape, dense(packed.qweight)
    sizes = {"size_k": k, "size_n": n}
    if packed.scheme == "awq":
        tiled = call("awq_marlin_repack", b_q_weight=qweight, num_bits=4, **sizes)
    else:
        tiled = call("gptq_marlin_repack", b_q_weight=qweight, perm=qweight.new_empty(0), num_bits=4, **sizes)
    return sizes | {
        "b_q_weight": tiled,
        "b_scales": call(
            "marlin_permute_scales", s=dense(packed.scales), group_size=packed.group_size, **sizes
        ),
        "b_zeros": call(
            "marlin_zero_points", zp=unpack(packed)[1], size_k=packed.groups, size_n=n, num_bits=4
        ),
        "b_q_type": resolve_name(UINT4),
        "workspace": qweight.new_zeros(gpu_of(qweight)[1]),  # a lock for each multiprocessor
    }


def _multiply(x: Tensor, packed: PackedWeight, x_scale: None) -> Tensor:
    unused = dict.fromkeys(("c", "b_bias", "a_scales", "global_scale", "g_idx", "perm"))
    weight = repacked(_for_marlin, packed)
    return call("marlin_gemm", a=x, size_m=len(x), use_fp32_reduce=True, **weight, **unused)


def _adapter(kernel: str) -> Adapter:
    return Adapter(
        kernel,
        _multiply,
        HALVES,
        lambda m, k, n, group: group in (32, 64, 128, k) and k % 128 == n % 64 == 0,
        "one group or groups of 32, 64 or 128 rows, k a multiple of 128 and n of 64",
    )


BACKEND = Adapters({"gptq": _adapter("gptq_marlin_gemm"), "awq": _adapter("awq_marlin_gemm")})
