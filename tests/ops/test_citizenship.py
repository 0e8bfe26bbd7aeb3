"""The built-in ops under PyTorch's compilers, tracers and transforms: right, and served by the kernel."""

import io
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from builtin import INDEX_OPS, INDEXED_OPS, ROW_OPS, each_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from opbench import ops
from opbench.dispatch.torch_library.selection import proxy_of

every_op = each_of(ROW_OPS, slow=[ops.add_rmsnorm, ops.layernorm, ops.m_rope])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def inputs(op, dtype=torch.float32, device="cpu", size=3, **variant):
    """With two tensors first, and the first dimension set to `size`."""
    torch.manual_seed(0)
    first, *_, last = op.spec.dimensions
    return op.spec.inputs(dtype, device, **{first: size, last: 8}, **variant)


def reference(op):
    return lambda *args: op.call_with_backend("pytorch", *args)


def loss_of(function):
    return lambda *args: sum(result.sin().sum() for result in tree_leaves(function(*args)))


def with_gradients(function, args):
    trained = [arg.detach().requires_grad_() for arg in args[:2]]
    loss = function(*trained, *args[2:])
    return loss, torch.autograd.grad(loss, trained)


def in_a_fresh_process(script, **environment):
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=os.environ | environment, check=True)


@every_op
def test_opcheck(op):
    assert op.operator is getattr(torch.ops.opbench, op.name).default
    args = inputs(op)
    transposed = args[0].transpose(0, 1).contiguous().transpose(0, 1)
    torch.library.opcheck(op.operator, (transposed.requires_grad_(), args[1].requires_grad_(), *args[2:]))


@pytest.mark.slow
@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_opcheck_on_every_variant(op, dtype):
    for variant in ({}, *({name: values[-1]} for name, values in op.spec.variants.items())):
        args = inputs(op, dtype, **variant)
        torch.library.opcheck(op.operator, args)
        torch.library.opcheck(op.operator, (args[0].requires_grad_(), *args[1:]))


@every_op
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_dynamic_graph_runs_the_kernel_once_each_way(op, backend, launches):
    compiled = torch.compile(loss_of(op), fullgraph=True, dynamic=True, backend=backend)
    for stance, size in (("default", 6), ("fail_on_recompile", 7)):
        args = inputs(op, size=size)
        launches.clear()
        with torch.compiler.set_stance(stance):
            actual = with_gradients(compiled, args)
        assert launches == ["forward", "forward" if op in (ops.rope, ops.m_rope) else "backward"]
        torch.testing.assert_close(actual, with_gradients(loss_of(reference(op)), args), **CLOSE)


@each_of([*INDEXED_OPS, *INDEX_OPS])
def test_ops_on_indices_reach_their_kernels_from_compiled_code(op, launches):
    """Those whose sizes depend on the values of a grid break the graph."""
    first, *rest = op.spec.inputs(torch.float32, "cpu")
    trained = first.is_floating_point()

    def run(function):
        result = tree_leaves(function(first.requires_grad_(trained), *rest))[0]
        return result, torch.autograd.grad(result.sin().sum(), first) if trained else None

    whole = op in (ops.cross_entropy, ops.permute, ops.unpermute)
    actual = run(torch.compile(lambda *args: op(*args), fullgraph=whole, backend="aot_eager"))
    assert len(launches) == 1 + trained + (op is ops.cross_entropy)  # which finds its rows' statistics again
    torch.testing.assert_close(actual, run(reference(op)), **CLOSE)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_the_very_first_call_can_be_a_compiled_one(backend):
    in_a_fresh_process(f"""
        import torch
        from opbench import ops

        def block(x, weight, angles):
            hidden = ops.silu_and_mul(ops.rmsnorm(x, weight=weight))
            return sum(result.sum() for result in ops.rope(hidden, hidden, angles.cos(), angles.sin()))

        args = torch.randn(5, 2, 16, requires_grad=True), torch.randn(16), torch.randn(5, 4)
        loss = torch.compile(block, fullgraph=True, backend="{backend}")(*args)
        assert all(op.backends["cpp"].kernel for op in (ops.rmsnorm, ops.silu_and_mul, ops.rope))
        torch.testing.assert_close(*(torch.autograd.grad(value, args[0]) for value in (loss, block(*args))))
    """)


def test_a_float_that_changes_between_compiled_calls(launches):
    compiled = torch.compile(lambda x, w, eps: ops.rmsnorm(x, w, eps), fullgraph=True, backend="aot_eager")
    x, weight, _ = inputs(ops.rmsnorm)
    for eps in (0.5, 2.0, 3.0, 1):
        torch.testing.assert_close(compiled(x, weight, eps), reference(ops.rmsnorm)(x, weight, eps))
    assert launches == ["forward"] * 4


def test_a_compiled_call_that_the_kernel_declines_reaches_the_reference(launches):
    q, k, cos, sin, _ = inputs(ops.rope)
    x, weight, _ = inputs(ops.rmsnorm)

    def trains_angles(cos, sin):
        return loss_of(ops.rope)(q, k, cos, sin) + ops.rmsnorm(x, weight, cos.square().mean()).sum()

    compiled = torch.compile(trains_angles, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(f, (cos, sin)) for f in (compiled, trains_angles)), **CLOSE)


def test_mismatched_shapes_raise_the_same_error_when_compiled():
    with pytest.raises(ValueError, match="must match the last dimension"):
        torch.compile(lambda x: ops.rmsnorm(x, x[0, 1:]), backend="aot_eager")(torch.ones(2, 8))


def test_a_named_backend_and_the_op_itself_compile(launches):
    args = inputs(ops.rmsnorm)
    for function in (ops.rmsnorm, lambda *args: ops.rmsnorm.call_with_backend("cpp", *args)):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*args), reference(ops.rmsnorm)(*args))
    assert launches == ["forward"] * 2


def test_a_compiler_backend_can_tell_which_op_a_node_calls():
    found = []

    def backend(graph, example):
        found.extend((proxy_of(node.target), len(node.args)) for node in graph.graph.nodes)
        return graph

    torch.compile(lambda x, w: ops.silu_and_mul(ops.rmsnorm(x, w)), backend=backend)(*inputs(ops.rmsnorm)[:2])
    assert [pair for pair in found if pair[0]] == [(ops.rmsnorm, 2), (ops.silu_and_mul, 1)]
    assert proxy_of(torch.ops.opbench.rope) is proxy_of(torch.ops.opbench.rope.default) is ops.rope


class Calls(torch.nn.Module):
    def __init__(self, op, constants):
        super().__init__()
        self.op, self.constants = op, constants

    def forward(self, tensors):  # torch 2.9 writes broken guards for *args
        return self.op(*tensors, *self.constants)


@every_op
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_op(op, strict, launches):
    args = inputs(op)
    tensors = tuple(arg for arg in args if isinstance(arg, torch.Tensor))
    dynamic = tuple(
        {int(op is ops.m_rope and i > 1): torch.export.Dim.DYNAMIC} if tensor.ndim > 1 else None
        for i, tensor in enumerate(tensors)
    )
    program = torch.export.export(
        Calls(op, args[len(tensors) :]), (tensors,), dynamic_shapes=(dynamic,), strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert [node.target for node in loaded.graph.nodes if proxy_of(node.target)] == [op.operator]
    args = inputs(op, size=6)
    torch.testing.assert_close(loaded.module()(tuple(args[: len(tensors)])), reference(op)(*args))
    assert launches == ["forward"]


@every_op
def test_make_fx_records_the_operator(op):
    x, *rest = inputs(op)
    graph = make_fx(lambda x: op(x, *rest))(x)
    assert op.operator in [node.target for node in graph.graph.nodes]
    torch.testing.assert_close(graph(x + 1), reference(op)(x + 1, *rest))


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(op, dtype, launches):
    args = inputs(op, dtype)
    expected = op(*args)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(op(*args), expected, rtol=0, atol=0)
        torch.testing.assert_close(op.operator(*args), expected, rtol=0, atol=0)
    assert len(launches) == 3


@every_op
def test_inference_mode(op, launches):
    with torch.inference_mode():
        x, *rest = inputs(op)
        expected = reference(op)(x, *rest)
        compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
        batched = torch.vmap(lambda x: op(x, *rest))(x[None])
        for result in (
            op(x, *rest),
            compiled(x, *rest),
            tree_map_only(torch.Tensor, lambda t: t[0], batched),
        ):
            torch.testing.assert_close(result, expected)
    assert len(launches) == 3


def twice(x):
    return torch.stack((x, 2 * x))


func = torch.func
# Each with the launches that it makes: the reference gives batched, second and forward derivatives.
TRANSFORMS = {
    "grad": (lambda f, x: func.grad(f)(x), 2),
    "vjp": (lambda f, x: func.vjp(f, x)[1](torch.tensor(2.0)), 2),
    "grad of vmap": (lambda f, x: func.grad(lambda x: torch.vmap(f)(x).sum())(twice(x)), 2),
    "vmap of grad": (lambda f, x: torch.vmap(func.grad(f))(twice(x)), 1),
    "jacrev": (lambda f, x: func.jacrev(f)(x), 1),
    "grad of grad": (lambda f, x: func.grad(lambda x: func.grad(f)(x).square().sum())(x), 3),
    "backward of grad": (
        lambda f, x: torch.autograd.grad(func.grad(f)(x := x.clone().requires_grad_()).square().sum(), x),
        3,
    ),
    "jvp": (lambda f, x: func.jvp(f, (x,), (x.cos(),)), 0),
    "jvp of grad": (lambda f, x: func.jvp(func.grad(f), (x,), (x.cos(),)), 0),
    "jvp of a pullback": (lambda f, x: func.jvp(func.vjp(f, x)[1], (x.sum(),), (x.mean(),)), 1),
    "functionalize": (lambda f, x: func.functionalize(f)(x), 0),
}


@every_op
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(op, name, launches):
    transform, expected_launches = TRANSFORMS[name]
    x, *rest = inputs(op)
    results = [transform(lambda x, f=f: loss_of(f)(x, *rest), x) for f in (op, reference(op))]
    torch.testing.assert_close(*results, **CLOSE)
    assert len(launches) == expected_launches


@pytest.mark.parametrize("name", ["grad", "vmap of grad", "grad of vmap", "jvp"])
def test_torch_func_on_the_operator_and_under_compile(name, launches):
    transform, expected_launches = TRANSFORMS[name]
    x, weight, _ = inputs(ops.rmsnorm)

    def transformed(op):
        return lambda x: transform(lambda x: op(x, weight).sin().sum(), x)

    expected = transformed(reference(ops.rmsnorm))(x)
    compiled = torch.compile(transformed(ops.rmsnorm), fullgraph=True, backend="aot_eager")
    for function in (transformed(ops.rmsnorm.operator), compiled):
        torch.testing.assert_close(function(x), expected, **CLOSE)
    assert len(launches) == 2 * expected_launches


def test_per_sample_gradients_of_the_weight():
    x, weight = torch.randn(4, 3, 8), torch.randn(8)
    results = [
        torch.vmap(func.grad(loss_of(f), 1), (0, None))(x, weight)
        for f in (ops.rmsnorm, reference(ops.rmsnorm))
    ]
    torch.testing.assert_close(*results, **CLOSE)


def recompute_all():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


@every_op
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "compiled"])
def test_activation_checkpointing(op, kind, launches):
    def loss(*args):
        if kind == "selective":
            return checkpoint(loss_of(op), *args, use_reentrant=False, context_fn=recompute_all)
        return checkpoint(loss_of(op), *args, use_reentrant=kind == "reentrant")

    x, *rest = inputs(op)
    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if kind == "compiled" else loss
    function(x.requires_grad_(), *rest).backward()
    assert len(launches) == 3
    torch.testing.assert_close(x.grad, *torch.autograd.grad(loss_of(reference(op))(x, *rest), x), **CLOSE)


@every_op
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_give_shapes_and_gradients(op, kind, launches):
    args = inputs(op, torch.bfloat16)
    convert = FakeTensorMode().from_tensor if kind == "fake" else lambda tensor: tensor.to("meta")
    x, *rest = tree_map_only(torch.Tensor, convert, args)
    results = tree_leaves(op(x.requires_grad_(), *rest))
    for result, real in zip(results, tree_leaves(reference(op)(*args)), strict=True):
        assert (result.shape, result.dtype, result.device) == (real.shape, real.dtype, x.device)
    assert torch.autograd.grad(results[0].sum(), x)[0].shape == x.shape
    assert not launches
