"""Registration of the quantised ops' backends. All are for inference."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbench.dispatch import OpsProxy
from opbench.ops.common.backends import load_kernels
from opbench.ops.quantised import vllm_install
from opbench.ops.quantised.operands import capability

_FOLDER = Path(__file__).parent
_SOURCES = [_FOLDER, _FOLDER.parent / "common"]


def register_triton(proxy: OpsProxy, checker: Callable[..., bool | str]) -> None:
    """Register `run` of the module `<op>_triton`, which is imported on first need."""
    loader = functools.partial(_load_triton, f"{__package__}.{proxy.name}_triton")
    proxy.register_lazy(
        "triton", loader, checker=checker, static_checker=True, backward=False, sources=_SOURCES
    )


def register_vllm(
    proxy: OpsProxy,
    run: Callable[..., Any],
    checker: Callable[..., bool | str],
    kernels: Sequence[str],
    name: str = "vllm",
    deviations: Mapping[str, str] | None = None,
) -> None:
    """Register an adapter. It is available if it can call one of `kernels`, which are names in KERNELS."""
    proxy.register_lazy(
        name,
        functools.partial(_load_vllm, run, tuple(kernels)),
        checker=checker,
        static_checker=True,
        backward=False,
        devices="cuda",
        automatic=False,  # the adapters have never run on a GPU
        deviations=deviations,
        sources=_SOURCES,
    )


def too_old_for_triton(tensor: Any, fp8: bool) -> str | None:
    needed, found = 89 if fp8 else 80, capability(tensor)
    if found is None or found >= needed:
        return None
    return f"needs compute capability {needed / 10}, and this GPU has {found / 10}"


def _load_triton(module_name: str) -> Callable[..., Any]:
    return load_kernels(module_name).run


def _load_vllm(run: Callable[..., Any], kernels: Sequence[str]) -> Callable[..., Any]:
    vllm_install.require_usable(kernels)
    return run
