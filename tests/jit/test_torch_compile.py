import pytest
import torch

import opbench
from opbench.jit import emulate, register_torch_compile


def compiled_op(reference):
    op = opbench.op()(reference)
    register_torch_compile(op)
    return op


def marked(x, step=1):
    """Adds `step` when compiled, and nothing when run eagerly."""
    return x + step * torch.compiler.is_compiling()


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo is real. Inductor, which takes seconds a shape, is replaced by a recorder."""
    graphs, compile_ = [], torch.compile

    def record(graph, inputs):
        graphs.append(inputs)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend=record, **options)
    )
    return graphs


def test_any_number_of_shapes_and_values_compiles_statically_and_once(graphs):
    op = compiled_op(marked)
    for _ in range(2):
        for size in range(2, 14):
            assert op.call_with_backend("torch_compile", torch.zeros(size)).sum() == size
            assert op.call_with_backend("torch_compile", torch.zeros(1), step=size).item() == size
    assert len(graphs) == 24
    assert all(type(size) is int for (x,) in graphs for size in x.shape)


def test_it_raises_rather_than_run_eagerly(graphs):
    op = compiled_op(marked)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="eagerly"):
        op.call_with_backend("torch_compile", torch.zeros(2))


def test_a_graph_break_is_an_error(graphs):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled_op(broken).call_with_backend("torch_compile", torch.zeros(2))


@pytest.mark.parametrize("switch", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_switched_off_it_is_unavailable(monkeypatch, switch):
    monkeypatch.setenv(switch, "1")
    with pytest.raises(RuntimeError, match=f"unavailable.*{switch}"):
        compiled_op(marked).call_with_backend("torch_compile", torch.zeros(2))


def test_dispatch_never_picks_it():
    assert compiled_op(marked)(torch.zeros(1)).item() == 0


@pytest.mark.slow
def test_its_cpu_code_is_vectorised_and_threaded_even_inside_emulation():
    from torch._inductor.utils import run_and_get_code

    args = opbench.ops.rmsnorm.spec.inputs(torch.bfloat16, "cpu", rows=256, cols=2048)
    with emulate():
        result, (code,) = run_and_get_code(opbench.ops.rmsnorm.call_with_backend, "torch_compile", *args)
    torch.testing.assert_close(result, opbench.ops.rmsnorm.call_with_backend("pytorch", *args))
    assert "at::vec::Vectorized" in code
    assert torch.get_num_threads() == 1 or "#pragma omp parallel" in code


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("capability", "op", "dtype", "reason"),
    [
        (
            (7, 5),
            "rmsnorm",
            torch.bfloat16,
            "torch.bfloat16 needs compute capability 8.0, and this GPU has 7.5",
        ),
        ((7, 5), "rmsnorm", torch.float16, None),
        ((8, 0), "rmsnorm", torch.bfloat16, None),
        ((8, 0), "scaled_mm", torch.float16, "torch.float8_e4m3fn needs compute capability 8.9"),
        ((8, 0), "scaled_fp8_quant", torch.float16, "torch.float8_e4m3fn needs compute capability 8.9"),
        ((8, 9), "scaled_fp8_quant", torch.float16, None),
    ],
)
def test_it_declines_a_dtype_that_the_card_is_too_old_for(monkeypatch, capability, op, dtype, reason):
    op = getattr(opbench.ops, op)
    args = op.spec.inputs(dtype, "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    answer = op.backends["torch_compile"].declines(args, {}) or ""
    assert reason in answer if reason else "capability" not in answer
