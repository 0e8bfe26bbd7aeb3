"""Python imports this as it starts, when `opbench virtual` has put this folder on its path."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry).absolute() != Path(__file__).absolute().parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if importlib.util.find_spec("opbench"):  # the command may start other Pythons too
    from opbench.virtual import startup

    startup.prepare()
_run_hidden_sitecustomize()
