"""`quant_matmul` by the kernel that vLLM has for each scheme: ExLlama, AWQ, AllSpark and CUTLASS."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbench.ops.common.layout import as_matrix
from opbench.ops.common.products import without_autocast
from opbench.ops.quantised.formats import PackedWeight, to_words, unpack
from opbench.ops.quantised.operands import require_quant_matmul, result_dtype, unfit
from opbench.ops.quantised.vllm_install import call, cannot_call
from opbench.ops.quantised.vllm_tensors import HALVES, dense, gpu_of, repacked, too_large

AWQ_SPLITS = 8  # of k; this and the next two are as in vLLM's own layers
AWQ_DEQUANTISE_TOKENS = 256
ALLSPARK_CUBLAS_ROWS = 1024


def _for_exllama(packed: PackedWeight) -> tuple[Tensor, Tensor, Tensor]:
    shuffled = packed.qweight.clone(memory_format=torch.contiguous_format)
    no_order = shuffled.new_empty(0)
    call("gptq_shuffle", q_weight=shuffled, q_perm=no_order, bit=4)
    # Its v1 mode adds 1 without wrapping, and so reads a zero point of 0 as 16. v2 takes the true ones.
    zeros = unpack(packed)[1]
    assert zeros is not None
    return shuffled, to_words(zeros, dim=1), no_order


def _gptq_fits(m: int, k: int, n: int, group: int) -> bool:
    # Each block of 128 rows assumes that a group starts where it does, and steps by 32. Nothing is checked.
    return group % 32 == 0 and (group == k or 128 % group == 0 or group % 128 == 0)


def _gptq(x: Tensor, packed: PackedWeight, x_scale: None) -> Tensor:
    qweight, qzeros, no_order = repacked(_for_exllama, packed)
    return call(
        "gptq_gemm",
        a=x,
        b_q_weight=qweight,
        b_gptq_qzeros=qzeros,
        b_gptq_scales=dense(packed.scales),
        b_g_idx=no_order,
        use_exllama=True,
        use_v2_format=True,
        bit=4,
    )


def _dequantises(tokens: int) -> bool:
    """Whether vLLM's AWQ layer would dequantise the weight for `torch.matmul`, and not call `awq_gemm`."""
    return tokens >= AWQ_DEQUANTISE_TOKENS or os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"


def _awq(x: Tensor, packed: PackedWeight, x_scale: None) -> Tensor:
    qweight, scales, qzeros = map(dense, packed.tensors)
    if not _dequantises(len(x)):
        return call(
            "awq_gemm", input=x, qweight=qweight, scales=scales, qzeros=qzeros, split_k_iters=AWQ_SPLITS
        )
    weight = call(
        "awq_dequantize", qweight=qweight, scales=scales, zeros=qzeros, split_k_iters=0, thx=0, thy=0
    )
    with without_autocast(x):
        return x @ weight


def _awq_fits(m: int, k: int, n: int, group: int) -> bool:
    # awq_dequantize checks nothing, and leaves what lies outside whole tiles of 8 x 64 unwritten.
    return n % 64 == 0 and (k % 8 == 0 if _dequantises(m) else group % 32 == n % group == 0)


def _for_allspark(packed: PackedWeight) -> tuple[Tensor, Tensor]:
    offset = packed.qweight.view(torch.uint8) ^ 128  # it reads code + 128
    return call("allspark_repack_weight", qweight=dense(offset), scale=dense(packed.scales))[:2]


def _w8a16(x: Tensor, packed: PackedWeight, x_scale: None) -> Tensor:
    (qweight, scales), (capability, multiprocessors) = repacked(_for_allspark, packed), gpu_of(x)
    return call(
        "allspark_w8a16_gemm",
        a=x,
        b_qweight=qweight,
        b_scales=scales,
        b_qzeros=None,
        n=packed.shape[1],
        group_size=-1,
        sm_count=multiprocessors,
        sm_version=capability,
        CUBLAS_M_THRESHOLD=ALLSPARK_CUBLAS_ROWS,
        has_zp=False,
        n32k16_reorder=True,
    )


def _for_cutlass(packed: PackedWeight) -> tuple[Tensor, Tensor, Tensor]:
    assert packed.group_scales is not None
    return (
        call("cutlass_encode_and_reorder_int4b", b=dense(packed.qweight.T).T),
        call("cutlass_pack_scale_fp8", scales=dense(packed.group_scales)),
        dense(packed.scales.reshape(-1).float()),
    )


def _w4a8(x: Tensor, packed: PackedWeight, x_scale: Tensor) -> Tensor:
    qweight, group_scales, channel_scales = repacked(_for_cutlass, packed)
    return call(
        "cutlass_w4a8_mm",
        a=x,
        b_q=qweight,
        b_group_scales=group_scales,
        b_group_size=packed.group_size,
        b_channel_scales=channel_scales,
        a_token_scales=dense(x_scale.reshape(-1).float().expand(len(x))),
    )


class Adapter(NamedTuple):
    kernel: str  # in KERNELS
    multiply: Callable[[Tensor, PackedWeight, Any], Tensor]
    dtypes: tuple[torch.dtype, ...]
    fits: Callable[[int, int, int, int], bool]  # of m, k, n and the group size
    needs: str  # `fits` in words


ADAPTERS = {
    "gptq": Adapter(
        "gptq_gemm",
        _gptq,
        (torch.float16,),
        _gptq_fits,
        "groups of 32, 64 or a multiple of 128 rows, or one group of a multiple of 32",
    ),
    "awq": Adapter(
        "awq_gemm",
        _awq,
        (torch.float16,),
        _awq_fits,
        f"n a multiple of 64 and k of 8, and below {AWQ_DEQUANTISE_TOKENS} tokens groups of a multiple of 32 "
        "rows, and n a multiple of that size",
    ),
    "w8a16": Adapter(
        "allspark_w8a16_gemm",
        _w8a16,
        HALVES,
        lambda m, k, n, group: group == k and k % 16 == n % 16 == 0,
        "one group, and k and n in multiples of 16",
    ),
    "w4a8": Adapter(
        "cutlass_w4a8_mm",
        _w4a8,
        (torch.bfloat16,),
        lambda m, k, n, group: group == 128 and n % 128 == 0,
        "groups of 128 rows, and n a multiple of 128",
    ),
}


class Adapters:
    """A backend of `quant_matmul` that has an adapter for each of some schemes."""

    def __init__(self, by_scheme: dict[str, Adapter]) -> None:
        self.by_scheme = by_scheme
        self.kernels = [adapter.kernel for adapter in by_scheme.values()]

    def accepts(self, x: Tensor, *rest: Any) -> bool | str:
        packed, x_scale = PackedWeight(*rest[:-1]), rest[-1]
        scheme, scales = packed.scheme, packed.scales
        if reason := unfit(require_quant_matmul, x, packed, x_scale):
            return reason
        if scheme not in self.by_scheme:
            return f"has no kernel for {scheme}"
        adapter, (k, n) = self.by_scheme[scheme], packed.shape
        kernel = adapter.kernel
        if scales.dtype not in adapter.dtypes or result_dtype(x, packed) != scales.dtype:
            return f"{kernel} needs a result and scales of {' or '.join(map(str, adapter.dtypes))}"
        if not x.numel() or not n:
            return "vLLM takes no empty tensor"
        m = x.numel() // k
        if not adapter.fits(m, k, n, packed.group_size):
            return f"{kernel} needs {adapter.needs}"
        if scales.dtype == torch.bfloat16 and gpu_of(x)[0] < 80:
            return "bfloat16 needs compute capability 8.0"
        return too_large(m * k, k * n, m * n) or cannot_call(kernel, gpu_of(x)[0]) or True

    def run(self, x: Tensor, *rest: Any) -> Tensor:
        packed, x_scale = PackedWeight(*rest[:-1]), rest[-1]
        out = self.by_scheme[packed.scheme].multiply(dense(as_matrix(x)), packed, x_scale)
        return out.view(*x.shape[:-1], packed.shape[1])


BACKEND = Adapters(ADAPTERS)
