"""CUDA extensions of `torch.utils.cpp_extension` on the virtual GPU.

`loading` takes the place of torch's builder. `building` compiles the sources with nvcc to host code and PTX,
and links them to the stand-in for CUDA's runtime in runtime/, which calls `calls` to emulate each launch.
"""

from collections.abc import Callable
from typing import Any

import torch

from opbench._compat.cuda import on_cuda_extension


def refuse_without_a_gpu() -> None:
    """From now on, a CUDA extension raises where torch has no CUDA device.

    Torch might build it for minutes, and its launches would then fail in silence.
    """

    def build_or_refuse(options: dict[str, Any], build: Callable[[], Any]) -> Any:
        if not torch.cuda.is_available():
            raise RuntimeError(f"the CUDA extension {options['name']} needs a GPU, or the device `virtual`")
        return build()

    on_cuda_extension(build_or_refuse)
