"""A KernelBench problem (`Model`, `get_inputs`, `get_init_inputs`) and a solution (`ModelNew`), as an op."""

from opbench.targets.kernelbench.files import load, paired
from opbench.targets.kernelbench.problem import Problem

__all__ = ["Problem", "load", "paired"]
