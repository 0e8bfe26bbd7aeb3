"""What the GPU's clocks need. Ask for each where it is used: the virtual GPU replaces them."""

from typing import Any

from opbench._compat import private


def spin_kernel() -> Any:
    return private("torch.cuda._sleep", "timing on the device and graph clocks")


def triton_grid_executor() -> Any:
    """The class that launches interpreted kernels. Imports Triton's interpreter."""
    return private("triton.runtime.interpreter.GridExecutor", "refusing to time an interpreted kernel")
