"""Finding vLLM, and its kernels in `vllm._custom_ops` and `torch.ops._C`."""

import functools
import importlib
import importlib.util
import inspect
import os
import subprocess
import sys
from types import ModuleType

import torch

from opbench._compat.dispatcher import has_kernel_for
from opbench.dispatch.devices import missing_device, virtual_device
from opbench.executors import NotInstalled, Unavailable
from opbench.ops.quantised.vllm_kernels import KERNELS, RELEASE

WRAPPERS = "vllm._custom_ops"
IMPORT_SECONDS = 100


def wrappers() -> ModuleType:
    """Imports vLLM into this process. That also fills `torch.ops._C`."""
    require_installed()
    return importlib.import_module(WRAPPERS)


def require_installed() -> None:
    if sys.modules.get("vllm") is None and importlib.util.find_spec("vllm") is None:
        raise NotInstalled("the package vllm is not installed")


def missing_card() -> str | None:
    """Why this machine cannot run compiled kernels, which have no source to emulate."""
    return (
        "no CUDA device: compiled kernels need a real GPU" if virtual_device() else missing_device(("cuda",))
    )


def require_usable() -> None:
    """Import vLLM or raise. A build for another torch can abort as it loads, so a child tries first."""
    require_installed()
    if reason := missing_card():
        raise Unavailable(reason)
    if WRAPPERS not in sys.modules and (reason := _trial_import(os.pathsep.join(p or "." for p in sys.path))):
        raise Unavailable(reason)
    wrappers()


@functools.cache
def _trial_import(path: str) -> str | None:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", f"import {WRAPPERS}"],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"importing vllm takes more than {IMPORT_SECONDS} s"
    if not (code := child.returncode):
        return None
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    ending = f"is killed by signal {-code}" if code < 0 else f"exits with code {code}"
    return f"a process that imports vllm {ending}{': ' if last_words else ''}{last_words}"


def locate(name: str) -> tuple[str, str | None]:
    """Where this kernel is ("" for nowhere), and why it could run on no GPU, or None.

    The Python wrappers exist whatever was compiled, so the operators behind them are looked up too.
    """
    module, kernel = wrappers(), KERNELS.get(name)
    names = [name, kernel.renamed] if kernel and kernel.renamed else [name]
    for spelled in names:
        if callable(getattr(module, spelled, None)):
            found = f"{WRAPPERS}.{spelled}"
        elif hasattr(torch.ops._C, spelled):
            found = f"torch.ops._C.{spelled}"
        else:
            continue
        # What a user's wrapper calls is unknown, unless an operator has its name.
        known = kernel or hasattr(torch.ops._C, spelled)
        operators = (kernel and kernel.operators) or ((spelled,) if known else ())
        return found, next(filter(None, map(_not_compiled, operators)), None)
    return "", f"{_version()} has no {' or '.join(names)} in {WRAPPERS} or torch.ops._C"


def _not_compiled(operator: str) -> str | None:
    if not hasattr(torch.ops._C, operator):
        return f"torch.ops._C has no {operator}: vLLM's extension did not load, or was built without it"
    if not has_kernel_for(f"_C::{operator}", "CUDA"):
        return f"this build of vLLM declares {operator}, but holds no CUDA kernel for it"
    return None


def cannot_call(calls: dict[str, str], capability: int) -> str | None:
    """Why an adapter cannot make these calls, or None. Each function maps to the keywords it is given."""
    for name, keywords in calls.items():
        kernel = KERNELS.get(name)
        if reason := (kernel and kernel.unsuited(capability)) or _unlike_release(name, keywords, wrappers()):
            return f"{name}: {reason}"
    return None


@functools.cache
def _unlike_release(name: str, keywords: str, module: ModuleType) -> str | None:
    if reason := locate(name)[1]:
        return reason
    current = KERNELS[name].renamed or name if name in KERNELS else name
    try:
        inspect.signature(getattr(module, current)).bind(**dict.fromkeys(keywords.split()))
    except (AttributeError, TypeError) as error:
        return f"the adapter follows vLLM {RELEASE}, and {_version()} differs: {error}"
    return None


def _version() -> str:
    return f"vLLM {getattr(sys.modules['vllm'], '__version__', '')}".strip()
