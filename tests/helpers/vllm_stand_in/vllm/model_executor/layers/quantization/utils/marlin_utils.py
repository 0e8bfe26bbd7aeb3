from vllm._layouts import raw, scrambled, words_of


def marlin_permute_scales(s, size_k, size_n, group_size, is_a_8bit=False):
    assert s.shape == (1 if group_size == -1 else size_k // group_size, size_n)
    return scrambled(raw(s))


def marlin_zero_points(zp, size_k, size_n, num_bits, is_a_8bit=False):
    """`zp` is unpacked, and `size_k` counts its groups."""
    assert zp.shape == (size_k, size_n) and num_bits == 4
    return scrambled(words_of(zp))
