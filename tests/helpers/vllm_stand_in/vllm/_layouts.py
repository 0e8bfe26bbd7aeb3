"""Packing by bytes, which shares nothing with the library's packing by shifts."""

import torch

AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # of a word's nibbles, lowest first


def raw(tensor, *dtypes):
    """What a kernel that takes only the address may assume."""
    assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    assert not dtypes or tensor.dtype in dtypes
    return tensor


def scrambled(tensor):
    """Its own inverse."""
    if tensor.dtype == torch.float8_e4m3fn:
        return scrambled(tensor.view(torch.uint8)).view(tensor.dtype)
    return tensor.flatten().flip(0).view(tensor.shape)


def nibbles_of(words):
    """Along the last axis, lowest first."""
    assert words.dtype == torch.int32
    pairs = words.flatten().clone().view(torch.uint8)
    return torch.stack([pairs % 16, pairs // 16], -1).view(len(words), -1).int()


def words_of(nibbles):
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).contiguous().view(torch.int32)


def awq_codes(words):
    nibbles = nibbles_of(words).view(len(words), -1, 8)
    codes = torch.zeros_like(nibbles)
    codes[..., AWQ_COLUMNS] = nibbles
    return codes.flatten(1)


def weight_of(codes, zeros, scales):
    """Rounded to the dtype of the scales, as the kernels feed it to the multiplier."""
    rows = len(codes) // len(scales)
    steps = codes - zeros.repeat_interleave(rows, 0)
    return (steps * scales.float().repeat_interleave(rows, 0)).to(scales.dtype).float()
