"""The installed vLLM: importing it, whether the adapters can call its kernels, and calling them."""

import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from opbench._compat.dispatcher import has_kernel_for
from opbench.dispatch.devices import missing_device, virtual_device
from opbench.errors import describe_error
from opbench.executors import NotInstalled, Unavailable
from opbench.ops.quantised.vllm_kernels import CALLS, KERNELS, RELEASES, WRAPPERS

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


def require_usable(kernels: Sequence[str]) -> None:
    """Import vLLM, and raise unless one of these KERNELS can be called on one of the cards.

    A build for another torch can abort as it loads, so a child tries the import first.
    """
    require_installed()
    if reason := missing_card():
        raise Unavailable(reason)
    if WRAPPERS not in sys.modules and (reason := _trial_import(os.pathsep.join(p or "." for p in sys.path))):
        raise Unavailable(reason)
    cards = {_capability(), *map(_capability, range(torch.cuda.device_count()))}
    reasons = [cannot_call(name, capability) for name in kernels for capability in sorted(cards)]
    if all(reasons):
        raise Unavailable("; ".join(map(str, dict.fromkeys(reasons))))


def _capability(device: int | None = None) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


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


def call(name: str, **given: Any) -> Any:
    """Call one of CALLS, without those of its dropped keywords that the installed release lacks."""
    module = CALLS[name].module
    function = getattr(sys.modules.get(module) or importlib.import_module(module), name)
    for keyword in _lacking(function, CALLS[name].dropped):
        del given[keyword]
    return function(**given)


@functools.cache
def _lacking(function: Callable[..., Any], keywords: str) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters
    return tuple(keyword for keyword in keywords.split() if keyword not in parameters)


def look_up(name: str) -> tuple[str, str | None]:
    """Where a kernel is ("" for nowhere), and why it cannot run here, or None.

    One of KERNELS can run only if its adapter can call it. Of a user's, nothing is known but its name.
    """
    kernel = KERNELS.get(name)
    own = kernel.calls.split()[0] if kernel else name
    is_operator = hasattr(torch.ops._C, own)
    if callable(getattr(wrappers(), own, None)):
        where = f"{WRAPPERS}.{own}"
    elif is_operator:
        where = f"torch.ops._C.{own}"
    else:
        return "", f"{_version()} has no {own} in {WRAPPERS} or torch.ops._C"
    if kernel:
        return where, _mismatch(name, wrappers()) or missing_card() or kernel.unsuited(_capability())
    return where, (is_operator and _not_compiled(own)) or missing_card()


def cannot_call(name: str, capability: int) -> str | None:
    """Why its adapter cannot call this one of KERNELS on such a card, or None."""
    unsuited = KERNELS[name].unsuited(capability)
    return _mismatch(name, wrappers()) or (unsuited and f"{name}: {unsuited}")


@functools.cache
def _mismatch(kernel: str, installed: ModuleType) -> str | None:
    """How the installed release differs from what the kernel's adapter calls. `installed` keys the cache."""
    return next(filter(None, map(_why_not_callable, KERNELS[kernel].calls.split())), None)


def _why_not_callable(name: str) -> str | None:
    made = CALLS[name]
    try:
        function = getattr(importlib.import_module(made.module), name, None)
        if made.constant:
            pkgutil.resolve_name(made.constant)
    except Exception as error:
        return f"importing what {name} needs raises {describe_error(error)}"
    if not callable(function):
        return f"{_version()} has no {name} in {made.module}"
    try:
        keywords = {*made.keywords.split(), *made.dropped.split()} - {*_lacking(function, made.dropped)}
        inspect.signature(function).bind(**dict.fromkeys(sorted(keywords)))
    except (TypeError, ValueError) as error:
        return f"the adapter follows vLLM {RELEASES}, and the {name} of {_version()} differs: {error}"
    # The Python wrappers exist whatever was compiled.
    operators = (name,) if made.operators is None else made.operators
    return next(filter(None, map(_not_compiled, operators)), None)


def _not_compiled(operator: str) -> str | None:
    if not hasattr(torch.ops._C, operator):
        return f"torch.ops._C has no {operator}: vLLM's extension did not load, or was built without it"
    if not has_kernel_for(f"_C::{operator}", "CUDA"):
        return f"this build of vLLM declares {operator}, but holds no CUDA kernel for it"
    return None


def _version() -> str:
    return f"vLLM {getattr(sys.modules['vllm'], '__version__', '')}".strip()
