"""The arithmetic. Parameters are named as in the operators' schemas, or for WHOLE_FUNCTIONS as in Python.

Those that some releases lack have defaults here, and must be given as unused.
"""

import torch

from vllm._layouts import awq_codes, nibbles_of, raw, scrambled, weight_of, words_of

FP8, HALVES = torch.float8_e4m3fn, (torch.float16, torch.bfloat16)
TYPE_IDS = {"uint4": 1}
NOTHING = torch.empty(0)
# These do work of their own in Python.
WHOLE_FUNCTIONS = {
    "scaled_fp8_quant",
    "cutlass_scaled_mm",
    "allspark_repack_weight",
    "marlin_permute_scales",
    "marlin_zero_points",
}


def scaled_fp8_quant(
    input,
    scale=None,
    num_token_padding=None,
    scale_ub=None,
    use_per_token_if_dynamic=False,
    output=None,
    group_shape=None,
):
    assert input.ndim == 2 and input.stride(1) == 1 and input.numel()
    x, limit = input.float(), torch.tensor(448.0)
    sizes = x.abs().fmax(torch.tensor(0.0))
    if scale is None and use_per_token_if_dynamic:
        scale = (sizes.amax(1, keepdim=True) / 448).clamp(min=1 / 448 / 512)
        x = x / scale
    else:
        scale = sizes.max().view(1) / 448 if scale is None else raw(scale, torch.float32)
        x = x * (1 / scale)
    return x.fmin(limit).fmax(-limit).to(FP8), scale


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    assert out_dtype in HALVES and a.dtype == b.dtype
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0, "the real one would run Triton"
    assert a.stride(1) == b.stride(0) == 1 and b.stride(1) % 16 == 0
    assert scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1])
    product = raw(a, FP8, torch.int8).float() @ raw(b.T).T.float()
    out = raw(scale_a, torch.float32).view(-1, 1) * (raw(scale_b, torch.float32).view(1, -1) * product)
    return (out if bias is None else out + raw(bias, out_dtype)).to(out_dtype)


def gptq_shuffle(q_weight, bit, q_perm=NOTHING):
    assert bit == 4 and not q_perm.numel()
    q_weight.copy_(scrambled(raw(q_weight, torch.int32)))


def gptq_gemm(a, b_q_weight, b_gptq_qzeros, b_gptq_scales, use_exllama, use_v2_format, bit, b_g_idx=NOTHING):
    rows, size = torch.arange(a.shape[1]), a.shape[1] // len(b_gptq_qzeros)
    assert use_exllama and bit == 4 and not b_g_idx.numel() and size % 32 == 0
    groups = (rows - rows % 128) // size + rows % 128 // size  # as if one began with each block of 128
    zeros = nibbles_of(raw(b_gptq_qzeros)) + (0 if use_v2_format else 1)
    codes, scales = nibbles_of(scrambled(raw(b_q_weight)).T).T, raw(b_gptq_scales, torch.float16)
    weight = weight_of(codes, zeros[groups], scales[groups])
    out = a.new_zeros(len(a), weight.shape[1])
    for part, rows in zip(raw(a, torch.float16).split(128, 1), weight.split(128), strict=True):
        out += (part.float() @ rows).half()  # an atomic add in float16
    return out


def awq_dequantize(_kernel, _scaling_factors, _zeros, split_k_iters=0, thx=0, thy=0):
    assert len(_kernel) % 8 == _kernel.shape[1] % 8 == thx == thy == 0
    scales = raw(_scaling_factors, torch.float16)
    return weight_of(awq_codes(raw(_kernel)), awq_codes(raw(_zeros)), scales).half()


def awq_gemm(_in_feats, _kernel, _scaling_factors, _zeros, split_k_iters):
    n, group = 8 * _kernel.shape[1], _in_feats.shape[1] // len(_scaling_factors)
    assert n % 64 == group % 32 == n % group == 0
    x, weight = raw(_in_feats, torch.float16), awq_dequantize(_kernel, _scaling_factors, _zeros).float()
    parts = zip(x.chunk(split_k_iters, 1), weight.chunk(split_k_iters), strict=True)
    return torch.stack([(part.float() @ rows).half() for part, rows in parts]).sum(0)


def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits, perm=NOTHING, is_a_8bit=False):
    assert b_q_weight.shape == (size_k // 8, size_n) and num_bits == 4 and not perm.numel() and not is_a_8bit
    return scrambled(words_of(nibbles_of(raw(b_q_weight).T).T)).view(size_k // 16, 2 * size_n)


def awq_marlin_repack(b_q_weight, size_k, size_n, num_bits, is_a_8bit=False):
    assert b_q_weight.shape == (size_k, size_n // 8) and num_bits == 4 and not is_a_8bit
    return scrambled(words_of(awq_codes(raw(b_q_weight)))).view(size_k // 16, 2 * size_n)


def marlin_permute_scales(s, size_k, size_n, group_size, is_a_8bit=False):
    assert s.shape == (1 if group_size == -1 else size_k // group_size, size_n) and not is_a_8bit
    return scrambled(raw(s))


def marlin_zero_points(zp, size_k, size_n, num_bits, is_a_8bit=False):
    """`zp` is unpacked, and `size_k` counts its groups."""
    assert zp.shape == (size_k, size_n) and num_bits == 4 and not is_a_8bit
    return scrambled(words_of(zp))


def marlin_gemm(
    a,
    c_or_none,
    b_q_weight,
    b_bias_or_none,
    b_scales,
    global_scale,
    b_zeros_or_none,
    workspace,
    b_type_id,
    size_m,
    size_n,
    size_k,
    use_atomic_add,
    use_fp32_reduce,
    is_zp_float,
    a_scales=None,
    g_idx_or_none=None,
    perm_or_none=None,
    is_k_full=True,
):
    assert c_or_none is b_bias_or_none is global_scale is a_scales is g_idx_or_none is perm_or_none is None
    assert is_k_full and use_fp32_reduce and not use_atomic_add and not is_zp_float
    assert a.shape == (size_m, size_k) and b_q_weight.shape == (size_k // 16, 2 * size_n)
    assert size_n % 64 == size_k % 128 == 0 and size_k // len(b_scales) in (32, 64, 128, size_k)
    assert b_type_id == TYPE_IDS["uint4"], "only this type goes with zero points"
    assert (
        len(raw(workspace, torch.int32)) >= torch.cuda.get_device_properties(a.device).multi_processor_count
    )
    assert not workspace.any()
    codes, zeros = nibbles_of(scrambled(b_q_weight).view(size_k, -1)), nibbles_of(scrambled(b_zeros_or_none))
    return (raw(a, *HALVES).float() @ weight_of(codes, zeros, scrambled(raw(b_scales, a.dtype)))).to(a.dtype)


def allspark_repack_weight(qweight, scale, zero_point=None, has_zp=False):
    assert scale.shape == (1, qweight.shape[1]) and not has_zp
    padding = (0, -qweight.shape[1] % 32)
    qweight, scale = (torch.nn.functional.pad(t, padding) for t in (raw(qweight, torch.uint8), raw(scale)))
    return scrambled(qweight.T), scrambled(scale), None


def allspark_w8a16_gemm(
    a,
    b_qweight,
    b_scales,
    b_qzeros,
    n,
    group_size,
    sm_count,
    sm_version,
    CUBLAS_M_THRESHOLD,
    has_zp,
    n32k16_reorder,
):
    assert 80 <= sm_version < 90 and group_size == -1 and n32k16_reorder and not has_zp
    assert a.shape[1] % 16 == n % 16 == 0
    codes, scales = scrambled(b_qweight).T.int(), scrambled(raw(b_scales, a.dtype))
    weight = weight_of(codes, torch.full(scales.shape, 128), scales)[:, :n]
    return (raw(a, *HALVES).float() @ weight).to(a.dtype)


def cutlass_encode_and_reorder_int4b(B):
    return scrambled(raw(B.T, torch.int32)).T  # column-major


def cutlass_pack_scale_fp8(scales):
    return scrambled(raw(scales, FP8)).view(torch.uint8).flatten().repeat_interleave(8).view(FP8)


def cutlass_w4a8_mm(A, B, group_scales, group_size, channel_scales, token_scales, out_type, maybe_schedule):
    n = B.shape[1]
    assert group_size == 128 and A.shape[1] % 128 == n % 128 == 0 and out_type is maybe_schedule is None
    codes = nibbles_of(scrambled(raw(B.T))).T
    scales = scrambled(group_scales[::8]).view(-1, n)
    weight = weight_of(codes - 16 * (codes > 7), torch.zeros(scales.shape), scales)
    out = (raw(A, FP8).float() @ weight) * raw(channel_scales, torch.float32).view(1, n)
    return (out * raw(token_scales, torch.float32).view(len(A), 1)).bfloat16()
