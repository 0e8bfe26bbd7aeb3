"""The built-in ops under vmap: the results of a loop, from one launch."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, ones, randn
from torch.utils._pytree import tree_leaves

from opbench import ops
from opbench.dispatch import Declined

CASES = {
    "add_rmsnorm": (ops.add_rmsnorm, {"rows": 2, "cols": 8}),
    "layernorm": (ops.layernorm, {"rows": 2, "cols": 8}),
    "m_rope": (ops.m_rope, {"head_dim": 8}),
    "rmsnorm": (ops.rmsnorm, {"rows": 2, "cols": 8}),
    "rmsnorm, float32 weight": (ops.rmsnorm, {"rows": 2, "cols": 8, "float32_weight": True}),
    "silu_and_mul": (ops.silu_and_mul, {"rows": 2, "cols": 8}),
    "silu_and_mul, packed": (ops.silu_and_mul, {"rows": 2, "cols": 8, "packed": True}),
    "rope": (ops.rope, {"head_dim": 8}),
    "rope, interleaved in part": (ops.rope, {"head_dim": 8, "interleave": True, "partial_rotary": True}),
}
every_case = pytest.mark.parametrize("case", CASES)


def sample(case, dtype=torch.float32):
    op, sizes = CASES[case]
    torch.manual_seed(0)
    return op, op.spec.inputs(dtype, "cpu", **sizes)


def widen(args, in_dims, size):
    """Gives each argument that has an in_dim a batch of different values there."""
    return [
        arg if dim is None else torch.stack([arg + torch.randn_like(arg) for _ in range(size)], dim)
        for arg, dim in zip(args, in_dims, strict=True)
    ]


def loop(function, in_dims):
    def looped(*args):
        pairs = list(zip(args, in_dims, strict=True))
        size = next(arg.shape[dim] for arg, dim in pairs if dim is not None)
        results = [function(*(a if d is None else a.select(d, i) for a, d in pairs)) for i in range(size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return looped


def reference(op):
    return lambda *args: op.call_with_backend("pytorch", *args)


def each_in_dims(args):
    choices = [(None, 0, -1) if isinstance(arg, Tensor) else (None,) for arg in args]
    return [dims for dims in itertools.product(*choices) if set(dims) != {None}]


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_combination_of_batched_arguments_is_one_launch(case, dtype, launches):
    op, args = sample(case, dtype)
    for in_dims in each_in_dims(args):
        batch = widen(args, in_dims, 3)
        launches.clear()
        result = torch.vmap(op, in_dims)(*batch)
        assert launches == ["forward"], in_dims
        torch.testing.assert_close(result, loop(reference(op), in_dims)(*batch))


@every_case
def test_nested_vmap_is_one_launch_and_so_is_its_backward(case, launches):
    op, args = sample(case)

    @given(st.data())
    def nested(data):
        inner, outer = (data.draw(st.sampled_from(each_in_dims(args))) for _ in range(2))
        batch = widen(widen(args, inner, 2), outer, 3)
        first = batch[0].clone().requires_grad_()

        def run(function):
            result = function(first, *batch[1:])
            return result, torch.autograd.grad(
                (result if torch.is_tensor(result) else result[op is ops.add_rmsnorm]).sin().sum(), first
            )

        launches.clear()
        actual = run(torch.vmap(torch.vmap(op, inner), outer))
        assert len(launches) == 2
        torch.testing.assert_close(actual, run(loop(loop(reference(op), inner), outer)), rtol=1e-4, atol=1e-4)

    nested()


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.add_rmsnorm, (randn(8), randn(8), randn(8))),
        (ops.add_rmsnorm, (randn(2, 8), randn(2, 8), randn(8), torch.tensor(9.0))),
        (ops.layernorm, (randn(8), randn(8), None)),
        (ops.layernorm, (randn(2, 3, 8), randn(8), randn(8))),
        (ops.m_rope, (randn(2, 3, 2, 8), randn(1, 3, 1, 8), randn(3, 1, 3, 2), randn(3, 1, 3, 2), [1, 0, 1])),
        (ops.rmsnorm, (randn(8), randn(8))),
        (ops.rmsnorm, (randn(2, 3, 4, 8), randn(8))),
        (ops.rmsnorm, (randn(0, 8), randn(8))),
        (ops.rmsnorm, (randn(2, 8).double(), randn(8).half())),
        (ops.rmsnorm, (randn(2, 8), randn(8), torch.tensor(9.0))),
        (ops.silu_and_mul, (randn(()), randn(()))),
        (ops.silu_and_mul, (randn(8),)),
        (ops.silu_and_mul, (randn(2, 0),)),
        (ops.rope, (randn(3, 2, 8), randn(3, 1, 8), randn(3, 4), randn(3, 4))),
        (ops.rope, (randn(2, 3, 2, 8), randn(2, 3, 1, 8), randn(3, 4), randn(3, 4))),
        (ops.rope, (randn(2, 2, 3, 2, 8), randn(2, 2, 3, 1, 8), randn(2, 1, 2), randn(2, 1, 2))),
        (ops.rope, (randn(2, 3, 2, 8), randn(5, 1, 6), randn(1, 2), randn(1, 2))),
    ],
)
def test_unusual_ranks_and_broadcasts(op, args):
    for in_dims in each_in_dims(args):
        batch = widen(args, in_dims, 2)
        torch.testing.assert_close(torch.vmap(op, in_dims)(*batch), loop(reference(op), in_dims)(*batch))


@every_case
def test_an_empty_batch(case):
    op, args = sample(case)
    batch = [arg.new_empty(0, *arg.shape) if isinstance(arg, Tensor) else arg for arg in args]
    result = torch.vmap(op, tuple(0 if isinstance(arg, Tensor) else None for arg in args))(*batch)
    expected = op(*args)
    assert tree_leaves(result)[-1].shape == (0, *tree_leaves(expected)[-1].shape)


@pytest.mark.parametrize(
    ("op", "in_dims", "args"),
    [
        (ops.rmsnorm, (0, None), (ones(4), ones(4))),
        (ops.rmsnorm, (None, 0), (ones(2, 4), ones(4, 1))),
        (ops.silu_and_mul, (0,), (ones(4),)),
        (ops.silu_and_mul, (0, None), (ones(2, 3, 4), ones(6, 4))),
        (ops.rope, (0, 0, None, None), (ones(3, 2, 8), ones(3, 2, 8), ones(3, 4), ones(3, 4))),
    ],
)
def test_the_batch_never_makes_mismatched_samples_fit(op, in_dims, args):
    with pytest.raises(ValueError, match=r"must|needs"):
        torch.vmap(op, in_dims)(*args)


def test_a_named_backend_serves_the_batch_or_declines(launches):
    x, weight = randn(3, 2, 8), randn(8)
    torch.vmap(lambda x: ops.rmsnorm.call_with_backend("cpp", x, weight))(x)
    assert launches == ["forward"]
    with pytest.raises(Declined, match="float64"):
        torch.vmap(lambda x: ops.rmsnorm.call_with_backend("cpp", x, weight))(x.double())
