"""Registration of an op's backends."""

import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opbench.dispatch import OpsProxy
from opbench.jit import register_torch_compile
from opbench.jit.source import INCLUDE

_PACKAGES = Path(__file__).parents[3]
_MODULE_SUFFIXES = {"cuda_inline": "cuda", "triton": "triton", "cpp": "cpp"}


def register_backends(
    proxy: OpsProxy,
    kernels: str,
    run: Callable[..., Any],
    checker: Callable[..., bool | str],
    gradients: Callable[..., Any] | None = None,
    backends: Sequence[str] = tuple(_MODULE_SUFFIXES),
) -> None:
    """Register `torch_compile`, and `backends` from the modules `<kernels>_cuda`, `_triton` and `_cpp`.

    A module is imported on first need, and its `build()` called. The op is then `run(module, *args)`.
    `gradients(module, upstream, *args)` spares a compiled backward pass from repeating the forward one.
    """
    for backend in backends:
        module = f"{kernels}_{_MODULE_SUFFIXES[backend]}"
        proxy.register_lazy(
            backend,
            functools.partial(_load, module, run, gradients),
            checker=checker,
            static_checker=True,
            sources=[_PACKAGES / f"{module.replace('.', '/')}.py", Path(__file__).parent, INCLUDE],
        )
    register_torch_compile(proxy)


def _load(
    module_name: str, run: Callable[..., Any], gradients: Callable[..., Any] | None
) -> Callable[..., Any]:
    module = importlib.import_module(module_name)
    module.build()
    kernel: Any = functools.partial(run, module)
    kernel.gradient_rule = gradients and functools.partial(gradients, module)
    return kernel
