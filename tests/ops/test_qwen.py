"""The position and index ops against Hugging Face transformers' own Qwen2.5-VL functions."""

import pytest
import torch
from backends import each_backend
from hypothesis import given, settings
from hypothesis import strategies as st

from opbench import ops

pytest.importorskip("transformers")

import qwen

index_backends = each_backend("pytorch", "cpp", "cuda_inline")
all_backends = each_backend("pytorch", "cpp", "cuda_inline", "triton")
MERGES = st.sampled_from([2, 1, 3])
GRID = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))


def in_patches(grids, merge):
    return torch.tensor([(t, h * merge, w * merge) for t, h, w in grids], dtype=torch.int64).reshape(-1, 3)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@index_backends
@given(
    st.lists(GRID, min_size=1, max_size=5), MERGES, st.sampled_from([112, 42, 140, 1000]), st.integers(0, 1)
)
def test_get_window_index(call, grids, merge, window_size, spare):
    grid_thw = in_patches(grids, merge) + torch.tensor([0, spare, 0])
    args = (grid_thw, merge, window_size, 14)
    assert_same(call(ops.get_window_index, *args), qwen.get_window_index(*args))


@all_backends
@settings(max_examples=10)
@given(st.lists(GRID, min_size=1, max_size=5), MERGES)
def test_rot_pos_emb(call, grids, merge):
    inv_freq, grid_thw = 10000 ** -(torch.arange(20) / 20), in_patches(grids, merge)
    angles = call(ops.rot_pos_emb, inv_freq, grid_thw, merge)
    expected = qwen.vision_cos_and_sin(inv_freq, grid_thw, merge)
    assert_same((angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)), expected)


@all_backends
@pytest.mark.parametrize("sections", [[16, 24, 24], [3, 2, 1]])
def test_m_rope(call, sections):
    torch.manual_seed(0)
    rotary = qwen.text_rotary(2 * sum(sections), sections)
    q, k = (torch.randn(2, 7, heads, 2 * sum(sections)) for heads in (4, 2))
    positions = torch.randint(200, (3, 2, 7))
    angles = positions[..., None] * rotary.inv_freq
    actual = call(ops.m_rope, q, k, angles.cos(), angles.sin(), sections)
    torch.testing.assert_close(actual, qwen.m_rope(rotary, q, k, positions))


@st.composite
def prompts(draw):
    """Rows of text, images and videos, of which an image and a video may touch. Padding lies anywhere."""
    merge, rows, grids = draw(MERGES), [], {1: [], 2: []}
    for _ in range(draw(st.integers(1, 3))):
        kinds = []
        for kind in draw(st.lists(st.sampled_from([0, 1, 2]), min_size=1, max_size=5)):
            t, h, w = draw(GRID)
            if kind:
                grids[kind].append((t, h, w))
            kinds += [0] * (kinds[-1:] == [kind]) + [kind] * (t * h * w if kind else w)
        rows.append(kinds)
    seq, chance = max(map(len, rows)) + draw(st.integers(0, 3)), draw(st.randoms(use_true_random=False))
    masked = draw(st.booleans())
    kinds = torch.full((len(rows), seq), int(masked))
    mask = torch.zeros_like(kinds)
    for number, row in enumerate(rows):
        spare = sorted(chance.sample(range(seq), min(3, seq - len(row))))
        places = [place for place in range(seq) if not masked or place not in spare][-len(row) :]
        kinds[number, places], mask[number, places] = torch.tensor(row), 1
    images, videos = (in_patches(grids[kind], merge) if grids[kind] else None for kind in (1, 2))
    durations = st.lists(
        st.sampled_from([0.0, 0.1, 0.7, 1.0, 2.5]), min_size=len(grids[2]), max_size=len(grids[2])
    )
    seconds = draw(st.none() | durations.map(torch.tensor)) if grids[2] else None
    return kinds, images, videos, seconds, mask if masked else None, merge, draw(st.sampled_from([2, 25]))


def assert_both_rules(call, prompt):
    kinds, *rest = prompt
    for op in (ops.get_rope_index, ops.get_rope_index_spatial):
        actual = call(op, *prompt)
        assert_same(actual, qwen.by_the_rule_of(op, kinds.long(), *rest))
        if op.name == qwen.INSTALLED_RULE:
            assert_same(actual, qwen.rope_indexer(*rest[-2:])(kinds.long(), *rest[:-2]))


@index_backends
@given(prompts())
def test_get_rope_index(call, prompt):
    assert_both_rules(call, prompt)


@index_backends
def test_get_rope_index_on_rows_longer_than_a_block(call):
    *prompt, _ = ops.get_rope_index.spec.inputs(torch.int32, "cpu", 3, 500, 3, 4, 13, 16, padded=True)
    assert_both_rules(call, (*prompt, 100))


@index_backends
@pytest.mark.parametrize(
    ("name", "times", "delta"),
    [
        ("get_rope_index", [0, 0, 1, 1, 6, 6, 11, 11, 12, 13, 15, 16], 6),  # transformers 5.27.0
        ("get_rope_index_spatial", [0, 0, 1, 1, 6, 6, 11, 11, 3, 4, 6, 5], 1),  # 5.26.0
    ],
)
def test_two_videos_that_are_longer_than_wide_give_what_each_release_gave(call, name, times, delta):
    kinds, videos = torch.tensor([[2, 0, *[2] * 6, 0, 2, 2, 0]]), torch.tensor([[3, 2, 4], [2, 2, 2]])
    mask = (torch.arange(12) > 0).long()[None]
    positions, deltas = call(getattr(ops, name), kinds, None, videos, torch.tensor([2.5, 1.0]), mask)
    assert (positions[0, 0].tolist(), deltas.item()) == (times, delta)


@index_backends
@pytest.mark.parametrize(
    ("kinds", "images", "seconds"),
    [
        ([0, 1, 1, 1, 0], [[1, 4, 4]], 1.0),
        ([0, 1, 1, 1], [[1, 4, 4]], 1.0),
        ([1, 1, 1, 1, 1], [[1, 4, 4], [1, 2, 2]], 1.0),
        ([1, 0, 1], [[1, 2, 2]], 1.0),
        ([1, 1, 0, 1, 1], [[1, 2, 2], [1, 2, 6]], 1.0),
        ([1], [[1, 1, 2]], 1.0),
        ([0, 3], [[1, 2, 2]], 1.0),
        ([0, -1], [[1, 2, 2]], 1.0),
        ([2**32 + 1, 1], [[1, 2, 2]], 1.0),
        ([2, 2], [[1, 2, 2]], -1.0),
        ([2, 2], [[1, 2, 2]], torch.nan),
    ],
)
def test_types_that_do_not_fit_their_grids_are_an_error(call, kinds, images, seconds):
    args = map(torch.tensor, ([kinds], images, [[2, 2, 2]], [seconds]))
    with pytest.raises(ValueError, match="do not fit the grids"):
        call(ops.get_rope_index, *args)


@index_backends
def test_bad_grids_are_an_error(call):
    with pytest.raises(ValueError, match="negative"):
        call(ops.get_window_index, torch.tensor([[1, -2, -2]]))
    with pytest.raises(ValueError, match="negative"):
        call(ops.rot_pos_emb, torch.ones(2), torch.tensor([[-1, -2, 2]]))
    for huge in ([[2**62, 2, 2]] * 4, [[1, 2**33, 2**33]], [[2**28, 2, 2]] * 2):
        with pytest.raises(ValueError, match="or more"):
            call(ops.get_window_index, torch.tensor(huge))
    with pytest.raises(ValueError, match=r"or more|do not fit"):
        call(ops.get_rope_index, torch.tensor([[1]]), torch.tensor([[1, 2**33, 2**33]]))
    with pytest.raises(ValueError, match="must divide"):
        call(ops.rot_pos_emb, torch.ones(2), torch.tensor([[1, 2, 3]]))
    with pytest.raises(ValueError, match="at least one merged token"):
        ops.get_window_index(torch.tensor([[1, 2, 2]]), window_size=27)
