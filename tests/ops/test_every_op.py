"""What every built-in op must do under PyTorch's checker, compiler and transforms, whatever it computes."""

import pytest
import torch
from builtin import ALL_OPS, each_of
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opbench.targets.arguments import with_gradients
from opbench.tensors import tensors_in

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def example(op):
    """Its default arguments, which require a gradient wherever the op has one."""
    torch.manual_seed(0)
    return with_gradients(op, op.spec.inputs(op.spec.dtypes[0], "cpu"))


def trained(tree):
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def loss(results):
    return sum(result.float().sin().sum() for result in trained(results))


def takes_indices(args):
    """Only then may the size of a result depend on the values of an argument."""
    return any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors_in(args))


def is_fp8(tensor):
    return tensor.is_floating_point() and tensor.element_size() == 1


@pytest.mark.slow
@each_of(ALL_OPS)
def test_opcheck(op):
    args = example(op)
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(map(is_fp8, tensors_in(args))):  # this one cannot compare them
        tests.append("test_schema")
    for name, outcome in torch.library.opcheck(
        op.operator, args, test_utils=tests, raise_exception=False
    ).items():
        needs_values = takes_indices(args) and isinstance(outcome, GuardOnDataDependentSymNode)
        assert outcome == "SUCCESS" or needs_values, name


@pytest.mark.slow
@each_of(ALL_OPS)
def test_compiled_it_gives_the_same_results_and_gradients(op):
    args = example(op)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: op(*args), fullgraph=not takes_indices(args), backend="aot_eager")
    results = compiled(*args), op(*args)
    torch.testing.assert_close(*results)
    assert len(trained(results[0])) == len(trained(results[1]))
    if trained(results):
        gradients = (
            torch.autograd.grad(loss(each), trained(args), materialize_grads=True) for each in results
        )
        torch.testing.assert_close(*gradients, **CLOSE)


@each_of(ALL_OPS)
def test_torch_func_gives_the_references_gradient(op):
    first, *rest = args = example(op)
    if not (trained(first) and trained(op(*args))):
        pytest.skip("it has no gradient for its first argument")
    gradients = [torch.func.grad(lambda x, f=f: loss(f(x, *rest)))(first) for f in (op, op.__wrapped__)]
    torch.testing.assert_close(*gradients, **CLOSE)
