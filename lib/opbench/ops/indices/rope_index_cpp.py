"""Calls rope_index.cpp."""

from pathlib import Path
from typing import Any

from opbench.jit import CppKernel
from opbench.ops.indices.rope_index_host import C_PARAMETERS

FILL = CppKernel(Path(__file__).with_name("rope_index.cpp"), "rope_index", C_PARAMETERS)


def fill(tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> bool:
    try:
        FILL(*tensors, *numbers)
    except RuntimeError:  # it throws for nothing else
        return False
    return True
