import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opbench
from opbench import executors, ops

X = torch.linspace(-2, 2, 16).reshape(2, 8)


@pytest.fixture
def calls():
    """The eps of each call that rmsnorm serves."""
    seen = []

    def kernel(x, weight, eps):
        seen.append(eps)
        return ops.rmsnorm.call_with_backend("cpp", x, weight, eps)

    executors.single_op("counting", ops.rmsnorm, kernel)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("eps", [None, 1e-3])
def test_an_unchanged_model_runs_the_op_with_the_same_results(calls, dtype, eps):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.RMSNorm(8, eps)).to(dtype)

    def run():
        result = model(X.to(dtype) / 1000)  # small, so that eps matters
        return result, torch.autograd.grad(result.sum(), model[1].weight)

    expected = run()
    with opbench.replacing(ops.rmsnorm):
        actual = run()
    run()
    assert len(calls) == 1
    torch.testing.assert_close(actual, expected)


def test_calls_that_the_op_cannot_take_are_left_alone(calls):
    with opbench.replacing(ops.rmsnorm):
        F.rms_norm(X, (8,))
        F.rms_norm(X, (2, 8), torch.ones(2, 8))
        with pytest.raises(RuntimeError):
            F.rms_norm(X, (7,), torch.ones(8))
        (other := threading.Thread(target=F.rms_norm, args=(X, (8,), torch.ones(8)))).start()
        other.join()
        assert calls == []
        torch.rms_norm(X, [8], torch.ones(8), 0.5)
    assert calls == [0.5]


def test_without_an_adapter_the_op_takes_the_calls_that_fit_its_signature():
    @opbench.op(replaces=[F.silu, F.gelu])
    def marked(x):
        return F.silu(x) * 0 + 7  # its own call of the function does not recurse

    with opbench.replacing(marked):
        assert torch.nn.SiLU()(X).unique().tolist() == F.gelu(X).unique().tolist() == [7]
        assert F.silu(X.clone(), inplace=True).max() < 2
        assert F.gelu(X, approximate="tanh").max() < 2


def test_replacing_holds_under_torch_compile(calls):
    norm = torch.compile(torch.nn.RMSNorm(8, 0.25), backend="aot_eager", fullgraph=True)
    with opbench.replacing(ops.rmsnorm), torch.no_grad():
        result = norm(X)
    assert calls == [0.25]
    torch.testing.assert_close(result, F.rms_norm(X, (8,), eps=0.25))


def test_what_cannot_be_replaced_is_refused():
    with pytest.raises(ValueError, match="replaces nothing"):
        opbench.replacing(ops.rope)
    with pytest.raises(ValueError, match="PyTorch does not report its calls"):
        opbench.replacing(opbench.op(replaces=abs)(lambda x: x))
    with pytest.raises(TypeError, match="replaces takes torch functions"):
        opbench.op(replaces="relu")


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs a newer torch")
@pytest.mark.parametrize(
    "differentiate", [lambda loss, x: (loss.backward(), x.grad)[1:], torch.autograd.grad]
)
def test_a_checkpoint_runs_its_forward_again_on_the_op(calls, differentiate):
    norm, x = torch.nn.RMSNorm(8), X.clone().requires_grad_()
    with opbench.replacing(ops.rmsnorm):
        found = differentiate(checkpoint(norm, x, use_reentrant=False).sin().sum(), x)
    assert len(calls) == 2
    torch.testing.assert_close(found, torch.autograd.grad(norm(x).sin().sum(), x))


def test_a_single_op_takes_a_builtins_keywords():
    def kernel(x, approximate="none"):
        return x + 1

    executor = executors.single_op(
        "plus", F.gelu, kernel, checker=lambda x, approximate: approximate == "none"
    )
    with opbench.replacing(*executor.ops):
        exact, declined = torch.nn.GELU()(X), torch.nn.GELU("tanh")(X)
    assert torch.equal(exact, X + 1)
    assert torch.equal(declined, F.gelu(X, approximate="tanh"))
