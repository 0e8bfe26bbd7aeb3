"""The machine's description: hardware, package versions and memory."""

import contextlib
import functools
import math
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import opbench
from opbench.dispatch.devices import device_name, has_card, proc_field, torch_cuda_release, virtual_device
from opbench.errors import UsageError
from opbench.jit import BuildError, host_compiler
from opbench.machine import cgroups

_PACKAGES = (
    "triton",
    "numpy",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "external_accel",
    "vllm",
    "papermill",
)
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> dict[str, Any]:
    gpus = torch.cuda.device_count() if has_card() else 0
    return {
        "cpu": device_name("cpu"),
        "cores": cpu_count(),
        "memory_gib": round(_total_memory() / 2**30),
        "gpus": [device_name(f"cuda:{index}") for index in range(gpus)],
    }


def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "opbench": opbench.__version__,
        "torch": str(torch.__version__),
    }
    if cuda := torch_cuda_release():
        found["cuda"] = cuda
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with contextlib.suppress(BuildError):
        found["compiler"] = host_compiler.version()
    if library := nvml():
        with contextlib.suppress(library.NVMLError):
            found["driver"] = library.nvmlSystemGetDriverVersion()
    return found


@functools.cache
def nvml() -> Any:
    """The `pynvml` module, started. None without it, or without NVIDIA's driver."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def free_memory(device: str) -> int:
    """Bytes that new tensors on this device may take."""
    if device.startswith("cuda"):
        free = torch.cuda.mem_get_info(device)[0]
        return min(free, free_memory("cpu")) if virtual_device() else free
    available = proc_field("/proc/meminfo", "MemAvailable")
    limit = min(_total_memory(), _memory_setting() or _total_memory(), *cgroups.memory_left())
    return min(limit, int(available.split()[0]) * 1024) if available else limit


def worker_memory_limit() -> int:
    """The bytes at which a worker is stopped, before the system's OOM killer has to act."""
    return _memory_setting() or int(0.9 * free_memory("cpu"))


def resident_bytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE_BYTES
    except OSError:
        return 0


def _memory_setting() -> int | None:
    text = os.environ.get("OPBENCH_MEMORY_GIB")
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 2**30)
    raise UsageError(f"OPBENCH_MEMORY_GIB must be a positive number, not {text!r}")


def _total_memory() -> int:
    """That of the machine or container. Not a job's share of it, which a resume may change."""
    return min([os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES, *cgroups.container_limits()])


def busy_cpu_seconds() -> float:
    """The time that all cores have spent in user and system code. 0 where Linux does not say."""
    with contextlib.suppress(OSError):
        return sum(map(int, Path("/proc/stat").read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK")
    return 0.0


def current_core() -> int | None:
    """The core that this process is on. None where Linux does not say."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[36])
    return None
