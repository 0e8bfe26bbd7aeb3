"""Which devices this machine has, and which one a call is for."""

import contextlib
import functools
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MIXED = "mixed"


def virtual_device() -> Any:
    """The virtual GPU, in a process where it is `cuda:0`. Else None."""
    return vars(torch.cuda).get("_opbench_virtual_gpu")


def virtual_operations() -> int:
    """How many kernels and copies the virtual GPU has run in this process."""
    return gpu.operations if (gpu := virtual_device()) else 0


def has_card() -> bool:
    """Whether torch can use a real GPU."""
    return not virtual_device() and torch.cuda.is_available()


def torch_cuda_release() -> str | None:
    """The CUDA release that torch was built for. The virtual GPU states one in a CPU build too."""
    return gpu.torch_cuda_release if (gpu := virtual_device()) else torch.version.cuda


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def device_name(device: str) -> str:
    """The product name of "cpu" or of a CUDA device."""
    return torch.cuda.get_device_name(device) if device.startswith("cuda") else _cpu_name()


@functools.cache
def _cpu_name() -> str:
    return proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def proc_field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError), Path(path).open() as file:
        for line in file:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None


def missing_device(devices: tuple[str, ...] | None) -> str | None:
    """Why this machine can serve none of `devices`, or None when it can."""
    if devices != ("cuda",) or torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "no CUDA device: this build of torch is CPU-only"
    return "no CUDA device is visible"


def device_of(values: Iterable[Any]) -> str | None:
    """The device type of the tensors among `values`: None without any, MIXED when they disagree."""
    found = None
    for value in values:
        if isinstance(value, Tensor):
            # `.device.type` builds two objects; these flags cost a fifth of that.
            kind = "cpu" if value.is_cpu else "cuda" if value.is_cuda else value.device.type
        elif isinstance(value, (list, tuple)):
            kind = device_of(value) or ""
        elif isinstance(value, dict):
            kind = device_of(value.values()) or ""
        else:
            continue
        if kind and kind != found:
            if found is not None:
                return MIXED
            found = kind
    return found
