"""What the kernels cannot take is declined, and the proxy then gives the reference's answer or error."""

import copy
import pickle

import pytest
import torch
from builtin import ALL_OPS, INDEXED_OPS, ROW_OPS, each_of
from torch import ones
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # torch 2.16 keeps the tracer, but not its public name

from opbench import ops
from opbench.dispatch import Declined

every_op = each_of(ROW_OPS)
Q, K, ANGLES = ones(2, 3, 4, 8), ones(2, 3, 1, 8), ones(2, 3, 4)
AXES, GRID = ones(3, 2, 3, 4), torch.tensor([[1, 4, 4]])


class Subclass(torch.Tensor):
    pass


def inputs(op):
    torch.manual_seed(0)
    return op.spec.inputs(torch.float32, "cpu")


def first_result(op, backend, *args):
    result = op.call_with_backend(backend, *args) if backend else op(*args)
    return result[0] if isinstance(result, tuple) else result


def assert_declined(op, args, reason):
    for backend in {"cpp", "triton", "cuda_inline", "liger"} & set(op.backends):
        assert reason in op.backends[backend].declines(args, {})
    with pytest.raises(Declined):
        op.call_with_backend("cpp", *args)


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        (ops.rmsnorm, (ones(2, 8), ones(7)), "does not match"),
        (ops.rmsnorm, (ones(2, 8), ones(1, 8)), "does not match"),
        (ops.rmsnorm, (ones(()), ones(())), "does not match"),
        (ops.layernorm, (ones(2, 8), ones(8), ones(7)), "same shape"),
        (ops.m_rope, (Q, K, ANGLES, ANGLES, [2, 1, 1]), "must be"),
        (ops.m_rope, (Q, K, AXES, AXES, [2, 1, 2]), "add up to the 4 angles"),
        (ops.m_rope, (Q, K, AXES, AXES, [5, -1, 0]), "add up to the 4 angles"),
        (ops.m_rope, (Q, K, AXES, AXES, [2, 2]), "three sizes"),
        (ops.rot_pos_emb, (ones(2, 2), GRID, 2), "one dimension"),
        (ops.rot_pos_emb, (ones(2), GRID[0], 2), "(images, 3)"),
        (ops.rot_pos_emb, (ones(2), GRID, 0), "positive"),
        (ops.get_window_index, (GRID, 2, 112, 0), "patch_size"),
        (ops.get_rope_index, (GRID, None, None, None, GRID.T), "must match"),
        (ops.get_rope_index, (GRID, None, GRID, ones(2)), "one value for each"),
        (ops.permute, (ones(2, 8), GRID), "must be"),
        (ops.permute, (ones(1, 8), GRID, -1), "from 0 up"),
        (ops.unpermute, (ones(2, 8), GRID[0]), "must be"),
        (ops.unpermute, (ones(3, 8), GRID[0], ones(1, 2)), "at least 3"),
        (ops.cross_entropy, (ones(2, 8), GRID[0]), "must be"),
        (ops.silu_and_mul, (ones(2, 7),), "odd"),
        (ops.silu_and_mul, (ones(2, 8), ones(8)), "differ in shape"),
        (ops.rope, (Q, K, ones(2, 3, 5), ones(2, 3, 5)), "too many for a head_dim"),
        (ops.rope, (Q, K, ones(2, 2, 4), ones(2, 2, 4)), "do not broadcast"),
        (ops.rope, (Q, K, ANGLES, ones(2, 3, 2)), "must be"),
        (ops.rope, (Q, K, ANGLES[None], ANGLES[None]), "too many dimensions"),
        (ops.rope, (Q, ones(2, 2, 1, 8), ANGLES, ANGLES), "only in their number of heads"),
        (ops.rope, (ones(4, 8), ones(4, 8), ones(4, 4), ones(4, 4)), "must be"),
    ],
)
def test_mismatched_shapes_are_an_error(op, args, reason):
    assert_declined(op, args, reason)
    with pytest.raises(ValueError, match=r"\d|\(\)"):
        op(*args)


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        (ops.rmsnorm, (ones(2, 8).double(), ones(8).double()), "float64"),
        (ops.rmsnorm, (ones(2, 8), ones(8).half()), "weight must be"),
        (ops.rmsnorm, (ones(2, 8), ones(8), torch.tensor(0.5)), "eps"),
        (ops.rmsnorm, (ones(2, 8).as_subclass(Subclass), ones(8)), "Subclass"),
        (ops.rmsnorm, (ones(2, 8, dtype=torch.cfloat).mul(1j).conj().imag, ones(8)), "negated"),
        (ops.silu_and_mul, (ones(8), ones(8).half()), "float16"),
        (ops.silu_and_mul, (ones(()), ones(())), "dimension"),
        (ops.rope, (Q, K.half(), ANGLES, ANGLES), "float16"),
        (ops.rope, (Q, K, ANGLES.half(), ANGLES.half()), "must be float32"),
        (ops.rope, (Q, K, ANGLES, ANGLES.clone().requires_grad_()), "no gradient"),
    ],
)
def test_what_only_the_reference_can_do_reaches_it(op, args, reason):
    assert_declined(op, args, reason)
    torch.testing.assert_close(op(*args), op.call_with_backend("pytorch", *args))


def test_tensors_with_no_plain_memory_are_declined():
    freed = ones(2, 8)
    freed.untyped_storage().resize_(0)
    assert_declined(ops.rmsnorm, (freed, ones(8)), "no memory")
    assert_declined(ops.rmsnorm, (ones(2, 8).to_sparse(), ones(8)), "dense")
    assert_declined(ops.rmsnorm, (ones(2, 8), None), "NoneType")


def test_keywords_and_parameters_reach_the_kernel():
    x, weight = torch.randn(2, 8), torch.nn.Parameter(torch.randn(8))
    result = ops.rmsnorm(weight=weight, x=x, eps=0.5)
    assert result.grad_fn.name() == "rmsnormBackward"
    torch.testing.assert_close(result, ops.rmsnorm.call_with_backend("pytorch", x, weight, 0.5))


@each_of([*ROW_OPS, *INDEXED_OPS])
def test_double_backward(op):
    def penalty_gradient(backend):
        x, *rest = inputs(op)
        x.requires_grad_()
        result = first_result(op, backend, x, *rest)
        (grad,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    torch.testing.assert_close(penalty_gradient("cpp"), penalty_gradient("pytorch"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_as_both_arguments(create_graph):
    x = torch.randn(3, 8, requires_grad=True)
    results = [ops.silu_and_mul.call_with_backend(backend, x, x).sum() for backend in ("cpp", "pytorch")]
    torch.testing.assert_close(*(torch.autograd.grad(out, x, create_graph=create_graph) for out in results))


@each_of([*ROW_OPS, *INDEXED_OPS])
def test_batched_upstream_gradients(op):
    def gradients(backend):
        x, *rest = inputs(op)
        result = first_result(op, backend, x.requires_grad_(), *rest)
        return torch.autograd.grad(result, x, torch.randn(2, *result.shape), is_grads_batched=True)

    torch.testing.assert_close(gradients("cpp"), gradients("pytorch"), rtol=1e-5, atol=1e-4)


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(torch.stack((x, 2 * x))),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "forward mode": dual_tangent,
    "jit.trace": lambda function, x: jit_trace(function, x, check_trace=False)(x + 1),
    "make_fx": lambda function, x: make_fx(function)(x)(x + 1),
}


@each_of([*ROW_OPS, ops.cross_entropy, ops.permute, ops.unpermute])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_transforms_and_tracers_see_the_reference(op, transform):
    x, *rest = inputs(op)

    def bound_to(backend):
        return lambda x: first_result(op, backend, x, *rest)

    results = [TRANSFORMS[transform](bound_to(backend), x) for backend in (None, "pytorch")]
    torch.testing.assert_close(*results)


@every_op
def test_a_result_can_be_changed_in_place_and_a_changed_input_is_noticed(op):
    x, *rest = inputs(op)

    def run():
        if op is ops.add_rmsnorm:  # its first result is the sum, whose gradient needs no input
            return op.call_with_backend("cpp", x, *rest)[1]
        return first_result(op, "cpp", x, *rest)

    x.requires_grad_()
    run().mul_(2).sum().backward()
    result = run()
    rest[1 if op in (ops.rope, ops.m_rope, ops.add_rmsnorm) else 0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_rope_gives_no_gradient_through_an_unused_result():
    q, k = Q.clone().requires_grad_(), K.clone().requires_grad_()
    ops.rope.call_with_backend("cpp", q, k, ANGLES, 0 * ANGLES)[1].sum().backward()
    assert q.grad is None
    assert torch.equal(k.grad, K)


@each_of(ALL_OPS)
def test_ops_travel_by_name(op):
    assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
