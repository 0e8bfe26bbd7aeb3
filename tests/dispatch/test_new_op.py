"""The folder that docs/ops.md describes is all that a new built-in op needs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from opbench import ops
from opbench.ops.common.backends import register_backends

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, torch
from opbench import ops

assert "relu2" in ops.__all__ and "triton" not in sys.modules
assert list(ops.relu2.backends) == ["cuda_inline", "triton", "torch_compile", "pytorch"]

import gpu_steps, opbench
from opbench.params import resolving

assert "relu2" in resolving.load("nightly").params["ops"]
steps = gpu_steps.plan_steps(["relu2"], None, "virtual", False)
assert {step.subject for step in steps if step.items} == {"relu2"}
assert "relu2" in set(opbench.status()["op"])
frame = opbench.check("relu2", backends=["triton", "cuda_inline"], dtypes="bfloat16", probes="quick").frame
assert set(frame["status"]) <= {"ok", "skipped"}, set(frame["reason"])
passed = frame[(frame["status"] == "ok") & frame["probe"].str.startswith("gradient")]
assert set(passed["backend"]) == {"triton", "cuda_inline"}
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project, with the manual's folder added. Gives a function that runs a script in it."""
    for folder in ("lib", "params", "notebooks", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (folder := tmp_path / "lib/opbench/ops/relu2").mkdir()
    for name, text in re.findall(r"```py\n# (\S+)\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.S):
        (folder / name).write_text(text)
    path = {"PYTHONPATH": os.pathsep.join(str(tmp_path / folder) for folder in ("lib", "scripts"))}
    return lambda script: subprocess.run(
        [sys.executable, "-c", script], env=os.environ | path, cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_manuals_op_is_found_everywhere_and_is_right(checkout):
    done = checkout(SCRIPT)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_two_ops_of_one_name_are_refused(checkout, tmp_path):
    shutil.copytree(tmp_path / "lib/opbench/ops/relu2", tmp_path / "lib/opbench/ops/twin")
    message = "opbench.ops.relu2.relu2_op and opbench.ops.twin.relu2_op both define relu2"
    assert message in checkout("import opbench.ops").stderr


@pytest.mark.slow
def test_a_folder_whose_op_file_is_misnamed_is_pointed_out(checkout, tmp_path):
    folder = tmp_path / "lib/opbench/ops/relu2"
    (folder / "relu2_op.py").rename(folder / "relu2.py")
    (folder.with_name("deleted") / "__pycache__").mkdir(parents=True)  # as git leaves one
    done = checkout("import opbench.ops")
    assert done.returncode == 0
    assert re.findall(r"Warning: (.*) adds no op", done.stderr) == [str(folder)]


@pytest.mark.parametrize(
    ("backend", "error", "message"),
    [
        ("cuda", ValueError, "takes cuda_inline, triton, cpp, not 'cuda'"),
        ("cpp", ImportError, "no module opbench.ops.norms.absent_cpp: .* without 'cpp'"),
    ],
)
def test_a_backend_without_a_module_is_refused_at_once(backend, error, message):
    proxy = SimpleNamespace(__module__=ops.rmsnorm.__module__)
    with pytest.raises(error, match=message):
        register_backends(proxy, "absent", print, print, backends=[backend])
