"""Selections with ties: any valid choice passes, and no other."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import opbench
from opbench.validation import Expected

K = 4


def scores(dtype, device, rows=8, cols=32):
    if cols < K:
        raise ValueError("needs at least k columns")
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def with_payload(dtype, device, rows=8, cols=32):
    return scores(dtype, device, rows, cols) + scores(dtype, device, rows, cols)


def with_experts(dtype, device, rows=8, cols=32, hidden=16):
    return (*scores(dtype, device, rows, cols), torch.randn(cols, hidden, dtype=dtype, device=device))


def order(x, descending=True):
    """Breaks ties in an order of its own, which is neither of the plain ones."""
    shuffle = torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(7)).to(x.device)
    return shuffle[x[..., shuffle].argsort(dim=-1, descending=descending, stable=True)]


def top(x, k=K):
    indices = order(x)[..., :k].clone()
    return x.gather(-1, indices), indices


def torch_top(x, k=K):
    return tuple(x.topk(k))


def routing(select):
    def route(x):
        weights, ids = select(x.float().softmax(-1))
        return weights / weights.sum(-1, keepdim=True), ids.int()

    return route


def routing_on_logits(x):
    values, ids = top(x.float())
    return values.softmax(-1), ids.int()


def mask(select):
    return lambda x: torch.zeros_like(x, dtype=torch.bool).scatter(-1, select(x)[1], True)


def gathered(select):
    return lambda x, payload: payload.gather(-1, select(x)[1])


def mixture(select):
    def mix(x, experts):
        values, ids = select(x.float())
        return (values.softmax(-1)[..., None] * experts.float()[ids]).sum(1).to(x.dtype)

    return mix


def grouped(select):
    def route(x):
        groups = x.float().sigmoid().unflatten(1, (4, -1))
        best = select(select(groups, 1)[0].sum(-1), 2)[1]
        allowed = torch.zeros_like(groups[..., 0]).scatter(1, best, 1.0)
        return select((groups * allowed[..., None]).flatten(1), 2)

    return route


def nucleus(sort):
    def keep(x):
        indices = sort(x)
        probs = x.float().gather(-1, indices).softmax(-1)
        return x.masked_fill(
            torch.empty_like(indices).scatter(-1, indices, (probs.cumsum(-1) > 0.8).long()) > 0, 0
        )

    return keep


def at_rank(x, rank):
    index = order(x, descending=False)[:, rank].clone()
    return x.gather(1, index[:, None])[:, 0], index


def mode_at_first(x):
    values = x.mode().values
    return values, ((x == values[:, None]) | x.isnan() & values.isnan()[:, None]).int().argmax(1)


def with_gradient_through(indices_of):
    def candidate(x):
        values, indices = top(x)
        other = x.gather(-1, indices_of(x))
        return values.detach() + (other - other.detach()), indices

    return candidate


def first_of_equals(x):
    """Looks each value up again, so equal values get one index."""
    values = x.topk(K).values
    return values, (x[:, None, :] == values[..., None]).int().argmax(-1)


SOUND = {
    "topk": (torch_top, top, scores),
    "values only": (lambda x: x.topk(K).values, lambda x: top(x)[0], scores),
    "indices only": (lambda x: x.topk(K).indices, lambda x: top(x)[1], scores),
    "unsorted": (
        lambda x: tuple(x.topk(K, sorted=False)),
        lambda x: tuple(t.flip(1) for t in top(x)),
        scores,
    ),
    "unsorted values": (lambda x: x.topk(K, sorted=False).values, lambda x: top(x)[0].flip(1), scores),
    "sorted indices": (lambda x: x.topk(K).indices.sort().values, lambda x: top(x)[1].sort().values, scores),
    "first dimension": (
        lambda x: tuple(x.T.topk(K, dim=0, largest=False)),
        lambda x: (x.gather(1, order(x, False)[:, :K]).T, order(x, False)[:, :K].T),
        scores,
    ),
    "sort": (lambda x: tuple(x.sort(descending=True)), lambda x: top(x, x.shape[1]), scores),
    "sorted values": (lambda x: x.sort(descending=True).values, lambda x: top(x, x.shape[1])[0], scores),
    "slice of argsort": (lambda x: x.argsort(descending=True)[:, :K], lambda x: top(x)[1], scores),
    "kthvalue": (lambda x: tuple(x.kthvalue(3)), lambda x: at_rank(x, 2), scores),
    "median": (lambda x: tuple(x.median(1)), lambda x: at_rank(x, (x.shape[1] - 1) // 2), scores),
    "routing": (routing(torch_top), routing(top), scores),
    "routing on logits": (routing(torch_top), routing_on_logits, scores),
    "mask": (mask(torch_top), mask(top), scores),
    "gathered": (gathered(torch_top), gathered(top), with_payload),
    "mixture": (mixture(torch_top), mixture(top), with_experts),
    "grouped": (grouped(torch_top), grouped(top), scores),
    "nucleus": (nucleus(lambda x: x.argsort(descending=True)), nucleus(order), scores),
}
FAULTY = {
    "repeated index": (torch_top, first_of_equals, "twice"),
    "skips a rank": (lambda x: x.topk(K).indices, lambda x: order(x)[:, [0, 1, 2, K]], "which selects"),
    "out of range": (lambda x: x.topk(K).indices, lambda x: top(x)[1] + 1000, "selects from 32"),
    "not sorted": (torch_top, lambda x: tuple(t.flip(1) for t in top(x)), "which selects"),
    "mask by threshold": (mask(torch_top), lambda x: x >= x.topk(K).values[:, -1:], "differs"),
    "not renormalised": (routing(torch_top), lambda x: (top(x.softmax(-1))[0], top(x)[1].int()), "is off"),
    "gradient of another choice": (torch_top, with_gradient_through(lambda x: x.topk(K).indices), "gradient"),
    "mixture of unsorted": (
        lambda x: mixture(lambda x: x.topk(K, sorted=False))(x, x.T @ x),
        lambda x: mixture(top)(x, x.T @ x) * 1.001,
        "is off",
    ),
    "stable": (lambda x: x.argsort(dim=-1, descending=True, stable=True), order, "differs"),
    "max": (lambda x: x.max(-1).indices, lambda x: order(x)[:, 0].clone(), "differs"),
}


def check(reference, candidate, inputs, **options):
    options = {"dtypes": "float32", "only": "values.ties", "shapes": {"rows": 8}, "isolate": False} | options
    return opbench.check(reference, candidate, inputs=inputs, backends="candidate", **options)


@pytest.mark.parametrize("name", SOUND)
def test_any_valid_choice_passes(name):
    report = check(*SOUND[name])
    assert report.ok, report
    is_hidden = report.frame.left_out.str.contains("how it broke ties").any()
    assert is_hidden == (name in ("mixture", "grouped", "nucleus")), report.frame.left_out[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_any_valid_choice_passes_in_half_precision_and_on_zeros(name):
    report = check(*SOUND[name], dtypes="bfloat16", only=["base", "values.zeros", "values.huge", "gradient"])
    assert report.ok, report


@pytest.mark.parametrize("name", FAULTY)
def test_an_invalid_choice_fails(name, tmp_path):
    reference, candidate, words = FAULTY[name]
    report = check(
        reference, candidate, scores, only="base" if "mixture" in name else "values.ties", artifacts=tmp_path
    )
    assert report.failures.reason.str.contains(words).any(), report


def test_mode_may_give_any_index_of_its_value():
    assert check(lambda x: tuple(x.mode()), mode_at_first, scores, backward=False).ok


def test_a_hidden_choice_still_has_its_other_rows_judged(tmp_path):
    reference, candidate, inputs = SOUND["mixture"]

    def tied(dtype, device, rows=8):
        x, experts = inputs(dtype, device, rows)
        x[:, :5] = 9
        x[1:, 4] = 0
        return x, experts

    assert check(reference, candidate, tied, only="base").ok
    assert not check(
        reference, lambda *args: candidate(*args) * 1.01, tied, only="base", artifacts=tmp_path
    ).ok


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(1, 8), st.integers(2, 6))
def test_timing_accepts_indices_exactly_when_they_select_the_right_values(seed, k, levels):
    chance = torch.Generator().manual_seed(seed)
    x = torch.randint(levels, (2, 8), generator=chance).float()
    expected = Expected(opbench.op()(lambda x: x.topk(k).indices), [x])
    for indices in (top(x, k)[1], torch.randint(8, (2, k), generator=chance)):
        is_valid = (
            torch.equal(x.gather(1, indices), x.topk(k).values) and F.one_hot(indices).sum(1).max() == 1
        )
        assert (expected.fault(indices) is None) == is_valid
