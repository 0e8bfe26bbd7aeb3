"""The packed formats. The words here are worked out from the layouts of AutoGPTQ, AutoAWQ and vLLM."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opbench import ops, packing
from opbench.ops.quantised.formats import CODES, FP8, SCHEMES

schemes, seeds = st.sampled_from(SCHEMES), st.integers(0, 2**32)


def words(*rows):
    return torch.tensor(rows, dtype=torch.int64).to(torch.int32)


def hexadecimal(tensor):
    return [[word & 0xFFFFFFFF for word in row] for row in tensor.tolist()]


def test_gptq_packs_down_the_inputs_and_stores_zero_points_less_one():
    codes = (torch.arange(16)[:, None] + torch.arange(8)) % 16
    zeros = torch.tensor([[8] * 8, [1, 2, 3, 4, 12, 13, 14, 15]])
    packed = packing.pack("gptq", codes, torch.ones(2, 8), zeros)
    assert packed.qweight.shape == (2, 8)
    assert hexadecimal(packed.qweight[:, :2]) == [[0x76543210, 0x87654321], [0xFEDCBA98, 0x0FEDCBA9]]
    assert hexadecimal(packed.qzeros) == [[0x77777777], [0xEDCB3210]]


def test_a_stored_gptq_zero_point_of_fifteen_wraps_and_leaves_its_neighbours_alone():
    packed = packing.pack("gptq", torch.zeros(8, 8).int(), torch.ones(1, 8), torch.tensor([[0, 1] * 4]))
    assert hexadecimal(packed.qzeros) == [[0x0F0F0F0F]]
    assert packing.unpack(packed)[1].tolist() == [[0, 1] * 4]


def test_awq_packs_across_the_outputs_even_columns_first():
    codes = torch.stack([torch.arange(16), 15 - torch.arange(16)])
    packed = packing.pack("awq", codes, torch.ones(1, 16), codes[:1])
    assert hexadecimal(packed.qweight) == [[0x75316420, 0xFDB9ECA8], [0x8ACE9BDF, 0x02461357]]
    assert hexadecimal(packed.qzeros) == [[0x75316420, 0xFDB9ECA8]]


def test_w4a8_holds_twos_complement_and_rounds_the_group_product_to_fp8():
    codes, group_scales = torch.arange(-8, 8)[:, None], torch.tensor([[1.0], [3.0]]).to(FP8)
    packed = packing.pack("w4a8", codes, torch.tensor([[0.5]]), group_scales=group_scales)
    assert hexadecimal(packed.qweight) == [[0xFEDCBA98], [0x76543210]]
    # Above 16, e4m3 steps by 2: 21 lies between 20 and 22, and goes to the even mantissa.
    assert (2 * packing.dequantise(packed)).flatten().tolist() == [*range(-8, 0), 0, 3, 6, 9, 12, 15, 18, 20]


def test_known_words_through_the_op():
    x, scales = torch.eye(8), torch.full((1, 8), 0.5)
    gptq = ops.quant_matmul(x, words([0xFEDCBA98] * 8), scales, words([0x77777777]))
    assert gptq.T.tolist() == [[0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5]] * 8
    awq = ops.quant_matmul(x, words(*[[0x75316420]] * 8), scales, words([0x11111111]), scheme="awq")
    assert awq.tolist() == [[-0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3]] * 8
    w8a16 = ops.quant_matmul(x[:2, :2], torch.tensor([[-128], [127]]).char(), scales[:, :1], scheme="w8a16")
    assert w8a16.tolist() == [[-64], [63.5]]


def parts(scheme, groups, group_size, n, seed):
    chance, (low, high) = torch.Generator().manual_seed(seed), CODES[scheme]
    codes = torch.randint(low, high + 1, (groups * group_size, n), generator=chance)
    zeros = torch.randint(16, (groups, n), generator=chance) if scheme in ("gptq", "awq") else None
    scales = torch.rand(groups, n, generator=chance)
    return (codes, scales[:1], None, scales.to(FP8)) if scheme == "w4a8" else (codes, scales, zeros, None)


@given(schemes, st.integers(1, 3), st.sampled_from([0, 8, 24]), st.sampled_from([0, 8, 40]), seeds)
def test_unpacking_undoes_packing(scheme, groups, group_size, n, seed):
    codes, scales, zeros, group_scales = parts(scheme, groups, group_size, n, seed)
    packed = packing.pack(scheme, codes, scales, zeros, group_scales)
    found, found_zeros = packing.unpack(packed)
    assert packed.shape == codes.shape
    assert found.tolist() == codes.tolist()
    assert found_zeros is None if zeros is None else found_zeros.tolist() == zeros.tolist()


@given(st.sampled_from(["gptq", "awq"]), st.integers(0, 31), st.integers(0, 15), seeds)
def test_each_element_is_where_its_layout_says(scheme, row, col, seed):
    packed = packing.pack(scheme, *parts(scheme, 2, 16, 16, seed))
    qweight, qzeros, group = hexadecimal(packed.qweight), hexadecimal(packed.qzeros), row // 16
    if scheme == "gptq":
        code, zero = qweight[row // 8][col] // 16 ** (row % 8), qzeros[group][col // 8] // 16 ** (col % 8) + 1
    else:
        place = 16 ** [0, 2, 4, 6, 1, 3, 5, 7].index(col % 8)
        code, zero = qweight[row][col // 8] // place, qzeros[group][col // 8] // place
    assert packing.dequantise(packed)[row, col] == (code % 16 - zero % 16) * packed.scales[group, col]


@given(
    schemes,
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from([0, 1e-6, 1, 1e3]),
    st.sampled_from([-5, 0, 5]),
    seeds,
)
def test_quantising_moves_a_weight_by_half_a_step_at_most(scheme, dtype, size, mean, seed):
    weight = (size * (mean + torch.randn(32, 8, generator=torch.Generator().manual_seed(seed)))).to(dtype)
    packed = packing.quantise(weight, scheme, 16)
    steps = packed.scales.float() * (1 if scheme != "w4a8" else packed.group_scales.float())
    # For w4a8, fp8 holds the group scale and its product with a code to a sixteenth each.
    allowed = steps.repeat_interleave(16, 0) * (1 if scheme == "w4a8" else 0.5001)
    assert ((packing.dequantise(packed) - weight.float()).abs() <= allowed).all()
    if size >= 1:  # and no step is wider than it need be
        peaks = weight.float().abs().view(2, 16, 8).amax(1)
        assert (steps <= 1.07 * peaks / (127 if scheme == "w8a16" else 7)).all()


@given(st.sampled_from([torch.int8, FP8]), st.sampled_from([None, 0, 1]), seeds)
def test_8bit_operands_fill_their_range(dtype, dim, seed):
    matrix = torch.randn(5, 7, generator=torch.Generator().manual_seed(seed))
    codes, scale = packing.quantise_8bit(matrix, dtype, dim)
    assert scale.shape == {None: (1,), 0: (1, 7), 1: (5, 1)}[dim]
    assert (codes.float().abs().amax(dim) == (448 if dtype == FP8 else 127)).all()
    allowed = matrix.abs() / 16 + scale / 1024 if dtype == FP8 else 0.5001 * scale
    assert ((codes.float() * scale - matrix).abs() <= allowed).all()


@given(seeds)
def test_act_order(seed):
    codes, scales, zeros, _ = parts("gptq", 4, 8, 8, seed)
    chance = torch.Generator().manual_seed(seed)
    g_idx, x = (torch.randperm(32, generator=chance) // 8).int(), torch.randn(3, 32, generator=chance)
    packed, order = packing.sort_act_order(packing.pack("gptq", codes, scales, zeros), g_idx)
    expected = x @ ((codes - zeros[g_idx]) * scales[g_idx])
    torch.testing.assert_close(ops.quant_matmul(x[..., order], *packed), expected, atol=1e-4, rtol=0)


ONES = torch.ones(128, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packing.quantise(ONES, "nf4"), "unknown scheme 'nf4'. Known: gptq, awq"),
        (lambda: packing.quantise(ONES, "gptq", 48), "divide the weight's 128 rows"),
        (lambda: packing.quantise(ONES, "gptq", 0), "group_size must be"),
        (lambda: packing.quantise(ONES[:12], "gptq", -1), "k must be a multiple of 8"),
        (lambda: packing.quantise(ONES[:, :4], "awq"), "n must be a multiple of 8"),
        (lambda: packing.quantise(ONES / 0, "awq"), "NaN or infinity"),
        (lambda: packing.quantise(ONES.int(), "awq"), "matrix of floats"),
        (lambda: packing.quantise_8bit(ONES, torch.uint8), "dtype must be torch.int8"),
        (lambda: packing.pack("gptq", ONES.int() * 16, ONES[:1], ONES[:1].int()), "must lie in 0 to 15"),
        (lambda: packing.pack("gptq", ONES, ONES[:1]), "matrix of integers"),
        (lambda: packing.pack("gptq", ONES.int(), ONES[:1]), "gptq needs zero points"),
        (lambda: packing.pack("w8a16", ONES.int(), ONES[:1], ONES[:1].int()), "takes no zero points"),
        (lambda: packing.pack("w8a16", ONES.int(), ONES[:3]), "do not divide into 3 groups"),
        (lambda: packing.unpack(packing.quantise(ONES, "awq")._replace(scheme="gptq")), "as gptq, qweight"),
        (
            lambda: packing.sort_act_order(packing.quantise(ONES, "gptq"), ONES[:, 0].int()),
            "128 rows in each",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
