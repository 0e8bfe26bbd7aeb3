"""Run folders: writing rows safely, and reading them back."""

from opbench.store.runs import Run, load_run

__all__ = ["Run", "load_run"]
