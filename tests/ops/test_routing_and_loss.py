"""What permute, unpermute and cross_entropy mean, beyond agreeing with their references."""

import math

import pytest
import torch
from backends import each_backend
from hypothesis import given
from hypothesis import strategies as st

from opbench import ops
from opbench.jit import emulate

routers = each_backend("pytorch", "cpp", "cuda_inline", "triton")
losses = each_backend("pytorch", "cpp", "triton")


@routers
@given(
    st.lists(st.tuples(st.integers(-2, 5), st.sampled_from([0, 1, 2**62, -(2**63)])), max_size=9),
    st.integers(0, 20),
)
def test_permute_is_a_stable_sort(call, experts, kept):
    tokens, flat = torch.randn(len(experts), 5), [expert for pair in experts for expert in pair]
    expected = sorted(range(len(flat)), key=flat.__getitem__)[:kept]
    permuted, order = call(ops.permute, tokens, torch.tensor(flat, dtype=torch.int64).view(-1, 2), kept)
    assert order.tolist() == expected
    assert permuted.tolist() == [tokens[slot // 2].tolist() for slot in expected]


@routers
def test_unpermute_undoes_permute(call):
    tokens, indices = torch.randn(7, 24), torch.randint(3, (7, 2), dtype=torch.int32)
    assert torch.equal(call(ops.unpermute, *call(ops.permute, tokens, indices[:, 0])), tokens)
    halves = torch.full((7, 2), 0.5)
    assert torch.equal(call(ops.unpermute, *call(ops.permute, tokens, indices), halves), tokens)


@routers
def test_a_dropped_slot_adds_nothing_whatever_its_probability(call):
    probs = torch.tensor([[2.0, torch.nan], [torch.inf, torch.inf]])
    assert call(ops.unpermute, torch.ones(1, 2), torch.tensor([0]), probs).tolist() == [[2, 2], [0, 0]]


@pytest.mark.parametrize(
    ("order", "cause"), [([0, 2], "2, outside 0 to 1"), ([-1, 0], "-1, outside"), ([1, 1], "twice")]
)
def test_cpp_refuses_an_order_that_is_none(order, cause):
    with pytest.raises(RuntimeError, match=cause):
        ops.unpermute.call_with_backend("cpp", torch.ones(2, 4), torch.tensor(order))


@losses
def test_ignored_rows_have_no_loss_and_do_not_count(call):
    logits, target = torch.zeros(2, 3, 4), torch.tensor([[0, 7, 3], [7, 7, 1]], dtype=torch.int32)
    logits[1, 0] = torch.nan
    expected = {"none": (target != 7) * math.log(4), "sum": 3 * math.log(4), "mean": math.log(4)}
    for reduction, loss in expected.items():
        torch.testing.assert_close(
            call(ops.cross_entropy, logits, target, 7, reduction), torch.as_tensor(loss)
        )


@losses
def test_with_every_row_ignored_the_mean_is_nan_and_the_gradient_zero(call):
    logits = torch.randn(2, 4, requires_grad=True)
    loss = call(ops.cross_entropy, logits, torch.tensor([-100, -100]))
    assert loss.isnan()
    with emulate():
        assert not torch.autograd.grad(loss, logits)[0].any()


@losses
def test_masked_logits_may_fill_whole_blocks(call):
    logits = torch.full((1, 20_000), -torch.inf)
    logits[0, 17_000:17_002] = 1e4
    loss = call(ops.cross_entropy, logits.requires_grad_(), torch.tensor([17_000]))
    torch.testing.assert_close(loss, torch.tensor(math.log(2)))
    with emulate():
        gradient = torch.autograd.grad(loss, logits)[0]
    assert gradient.count_nonzero() == 2
    torch.testing.assert_close(gradient[0, 17_000:17_002], torch.tensor([-0.5, 0.5]))


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_that_is_no_class_never_gives_a_number(label):
    args = torch.ones(1, 4), torch.tensor([label])
    for backend in ("pytorch", "cpp"):
        with pytest.raises((IndexError, RuntimeError), match=f"arget {label} is out"):
            ops.cross_entropy.call_with_backend(backend, *args)
    with emulate():
        assert ops.cross_entropy.backends["triton"].loader()(*args).isnan()


def test_an_unknown_reduction_is_named():
    with pytest.raises(ValueError, match="not 'avg'"):
        ops.cross_entropy(torch.ones(1, 4), torch.tensor([0]), reduction="avg")
