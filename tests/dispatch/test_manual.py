"""The examples in docs/dispatch.md run as they stand."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_examples_run(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/dispatch.md").read_text()
    (tmp_path / "examples.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)))
    done = subprocess.run([sys.executable, tmp_path / "examples.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
