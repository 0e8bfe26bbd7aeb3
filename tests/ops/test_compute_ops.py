"""What attention, the matmul and the convolutions have in common."""

import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import opbench
from opbench import ops

FORWARD = ["sdpa", "fused_matmul", "conv2d", "fused_conv2d", "graph_conv2d"]
NAMES = [*FORWARD, "conv2d_input_grad", "conv2d_filter_grad"]
MANUAL = Path(__file__).parents[2] / "docs/compute-ops.md"


def example(name, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    op = getattr(ops, name)
    return op, op.spec.inputs(dtype, device)


@pytest.mark.parametrize("name", NAMES)
def test_the_default_backend_passes_on_the_default_shape(name):
    op, args = example(name)
    backend = op.explain(*args).chosen
    assert backend in ("flash", "vendor")
    report = opbench.check(op, backends=backend, dtypes="bfloat16", only="base", isolate=False)
    assert report.ok, report


@pytest.mark.parametrize("name", NAMES)
def test_float64_and_meta_tensors_work_and_the_op_pickles(name):
    op, args = example(name, torch.float64)
    result = op(*args)
    assert result.dtype is torch.float64
    assert op(*example(name, device="meta")[1]).shape == result.shape
    assert pickle.loads(pickle.dumps(op)) is op
    assert pickle.loads(pickle.dumps(op.spec.inputs)) is op.spec.inputs


@pytest.mark.parametrize("name", NAMES)
def test_autocast_changes_nothing(name):
    op, args = example(name)
    for backend in (op.explain(*args).chosen, "pytorch"):
        expected = op.call_with_backend(backend, *args)
        with torch.autocast("cpu"):
            torch.testing.assert_close(op.call_with_backend(backend, *args), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORWARD)
def test_a_whole_graph_holds_the_op_forward_and_backward(name, dynamic):
    op, args = example(name)
    leaves = [leaf.requires_grad_() for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    results = [(y, *torch.autograd.grad(y.square().sum(), leaves)) for y in (compiled(*args), op(*args))]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_appears_on_the_roofline(name):
    op, args = example(name)
    timings = opbench.bench(op, backends=op.explain(*args).chosen, dtypes="float32", budget=0.05)
    (row,) = timings.frame.to_dict("records")
    assert row["status"] == "ok" and row["tflop_per_s"] > 0 and row["ceiling_share"] > 0
    assert any(axes.has_data() for axes in timings.plot("roofline").axes)


@pytest.mark.slow
def test_importing_the_ops_starts_no_threads():
    """Jobs are forked from a process that has imported them, and OpenMP's threads would hang the forks."""
    count = "print(len(os.listdir('/proc/self/task')))"
    code = f"import os, torch; torch.set_num_threads(2); {count}; import opbench.ops; {count}"
    before, after = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert before == after


def test_the_examples_in_the_manual_run(tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)))
    assert "graph" in runpy.run_path(str(script))
