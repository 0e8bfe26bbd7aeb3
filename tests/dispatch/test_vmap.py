"""The plumbing generated from a schema and a batch rule, and users' ops under PyTorch's transforms."""

import copy
import pickle

import pytest
import torch
from torch import Tensor, randn, vmap

import opbench
from opbench import executors, ops


def first(tensor, dim, size):
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def with_kernel(reference, **options):
    """The op, and the shape of the first argument of each call of its backend."""
    op, shapes = opbench.op(**options)(reference), []
    op.register("kernel")(
        lambda *args, **kwargs: (shapes.append(args[0].shape), reference(*args, **kwargs))[1]
    )
    return op, shapes


def affine(x: Tensor, bias: Tensor | None = None, *, scale: float = 2.0) -> Tensor:
    return x * scale if bias is None else x * scale + bias


@pytest.fixture
def batched_affine():
    (op, shapes), seen = with_kernel(affine), []

    @op.register_batch_rule
    def _(info, in_dims, x, bias, *, scale):
        seen.append(in_dims)
        bias = None if bias is None else first(bias, in_dims[1], info.batch_size)
        return op(first(x, in_dims[0], info.batch_size), bias, scale=scale), 0

    return op, shapes, seen


def test_tensors_and_optional_tensors_are_unwrapped_with_their_dimensions(batched_affine):
    op, shapes, seen = batched_affine
    x, bias = randn(4, 3), randn(3, 4)
    assert torch.equal(vmap(op, (1, 0))(x, bias, scale=3.0), x.T * 3 + bias)
    assert torch.equal(vmap(op, 1, 1)(x), x * 2)
    assert torch.equal(vmap(op, (None, 0))(x[:, 0], bias), x[:, 0] * 2 + bias)
    assert (seen, shapes) == ([(1, 0), (1, None), (None, 0)], [(3, 4)] * 3)


def test_a_call_with_nothing_batched_goes_straight_through(batched_affine):
    op, shapes, seen = batched_affine
    x, y = randn(4), randn(3, 4)
    assert torch.equal(vmap(lambda y: op(x) + y)(y), x * 2 + y)
    assert (seen, shapes) == ([], [(4,)])


def test_nested_levels_each_use_the_rule(batched_affine):
    op, shapes, seen = batched_affine
    x, bias = randn(2, 4), randn(3, 4)
    assert torch.equal(vmap(lambda x: vmap(lambda b: op(x, b))(bias))(x), x[:, None] * 2 + bias)
    assert (len(seen), shapes) == (2, [(2, 3, 4)])


def test_tuple_and_list_results_are_wrapped_again():
    def pair(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), y.cos()

    def powers(x: Tensor, count: int) -> list[Tensor]:
        return [x**n for n in range(count)]

    (pair_op, pairs), (powers_op, lists) = with_kernel(pair), with_kernel(powers)
    pair_op.register_batch_rule(lambda info, in_dims, x, y: (pair_op(x, y), in_dims))
    powers_op.register_batch_rule(lambda info, in_dims, x, count: (powers_op(x, count), in_dims[0]))
    x, y = randn(4, 3), randn(5)
    torch.testing.assert_close(vmap(pair_op, (1, None))(x, y), vmap(pair, (1, None))(x, y))
    result = vmap(lambda x: powers_op(x, 3), 1)(x)
    assert isinstance(result, list)
    torch.testing.assert_close(result, [x.T**n for n in range(3)])
    assert pairs == lists == [(4, 3)]


@pytest.mark.parametrize("returns_it", [False, True])
def test_an_in_place_op_with_or_without_a_result(returns_it):
    def add_(x, y):
        x.add_(y)
        return x if returns_it else None

    op, shapes = with_kernel(add_, mutates="x")

    @op.register_batch_rule
    def _(info, in_dims, x, y):
        return op(x.movedim(in_dims[0], 0), first(y, in_dims[1], info.batch_size)), 0 if returns_it else None

    def call(x, y):
        assert op(x, y) is (x if returns_it else None)
        return x

    x, y = torch.zeros(4, 3), randn(4)
    vmap(call, (1, None))(x, y)
    assert torch.equal(x, y[:, None].expand(4, 3))
    assert shapes == [(3, 4)]
    with pytest.raises(RuntimeError, match="must be batched"):
        vmap(call, (None, 1))(y, x)


def takes_a_dict(x: Tensor, options: dict) -> Tensor: ...
def returns_a_number(x: Tensor) -> float: ...
def takes_no_tensor(size: int) -> Tensor: ...
def names_a_tensor(x: Tensor, *, mask: Tensor) -> Tensor: ...


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (takes_a_dict, "'options' is annotated"),
        (returns_a_number, "returns a Python float"),
        (takes_no_tensor, "takes no tensor"),
        (names_a_tensor, "'mask' is keyword-only"),
    ],
)
def test_an_unsupported_schema_is_refused_with_the_reason(reference, reason):
    with pytest.raises(TypeError, match=f"cannot have a batch rule.*{reason}"):
        opbench.op()(reference).register_batch_rule(lambda *args, **kwargs: None)


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda info, in_dims, x: None, "must take"),
        (lambda info, in_dims, x, bias, scale: x, "must return"),
        (lambda info, in_dims, x, bias, scale: (x, 1), "batch of 3 in dimension 1"),
        (lambda info, in_dims, x, bias, scale: ((x, x), 0), "returned 2 results"),
    ],
)
def test_a_malformed_rule_is_named(rule, error):
    op = opbench.op()(affine)
    with pytest.raises((TypeError, ValueError), match=error):
        op.register_batch_rule(rule)
        vmap(op)(randn(3, 4))


def test_without_a_rule_the_reference_serves_and_a_named_backend_declines():
    (op, shapes), x = with_kernel(affine), randn(3, 4)
    assert torch.equal(vmap(op)(x), 2 * x)
    assert not shapes
    assert "no batch rule" in op.explain_transforms(x)["vmap"]
    with pytest.raises(opbench.Declined, match="no batch rule"):
        vmap(lambda x: op.call_with_backend("kernel", x))(x)


def test_an_op_whose_shape_depends_on_values_says_that_it_is_exempt():
    (op, shapes), x = with_kernel(lambda x: x[x > 0], name="positives"), randn(9)
    with pytest.raises(NotImplementedError, match=r"positives is exempt.*depends on the values"):
        op(x.to("meta"))
    assert "exempt" in op.explain_transforms(x)["compile, export"]
    assert torch.equal(torch.compile(lambda x: op(x) + 1, backend="aot_eager")(x), x[x > 0] + 1)
    assert shapes == [(9,)]


def test_a_compiled_graph_follows_later_choices_and_uses_a_gradient_rule():
    op, calls = opbench.op()(affine), []
    op.register("a", gradient=lambda upstream, x, bias, *, scale: 7 * upstream)(
        lambda x, bias, *, scale: (calls.append("a"), x * scale)[1]
    )
    op.register("b")(lambda x, bias, *, scale: (calls.append("b"), x * scale)[1])
    compiled, x = torch.compile(op, fullgraph=True, backend="aot_eager"), randn(3, requires_grad=True)
    assert torch.autograd.grad(compiled(x).sum(), x)[0].tolist() == [7] * 3
    with executors.use("b"), torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
    assert calls == ["a", "b"]
    assert torch.equal(copy.deepcopy(op)(x), 2 * x)


def test_a_compiled_op_still_pickles():
    args = randn(2, 8), randn(8)
    torch.compile(ops.rmsnorm, fullgraph=True, backend="eager")(*args)
    assert pickle.loads(pickle.dumps(ops.rmsnorm)) is ops.rmsnorm


def test_32_threads_race_on_the_first_vmap(batched_affine, race):
    op, shapes, _ = batched_affine
    results = race(lambda index: vmap(op)(torch.full((3, 4), float(index))))
    assert [int(result[0, 0]) for result in results] == list(range(0, 64, 2))
    assert shapes == [(3, 4)] * 32
