import re
import runpy
from pathlib import Path

import pytest
import torch

from opbench.jit import emulate

MANUAL = Path(__file__).parents[2] / "docs/kernels.md"


def test_the_emulators_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.with_name("emulator.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["out"].tolist() == [0, 1, 4, 9, 16]


def test_the_examples_in_the_manual_run(tmp_path):
    pytest.importorskip("triton")
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)))
    square, x = runpy.run_path(str(script))["square"], torch.randn(1500)
    with emulate():
        for backend in ("cpp", "cuda_inline", "triton"):
            assert torch.equal(square.backends[backend].loader()(x), x * x)
