"""Find the CUDA headers: in NVIDIA's wheels, a conda environment or a toolkit.

CUDA 12 and 13 may be installed side by side. The release that torch was built for is preferred,
because the driver is known to load its code.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

# CUDA 12's wheels have a folder each under nvidia/. From CUDA 13 on they share one, such as nvidia/cu13.
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "cuda_nvrtc")


def include_folders() -> list[Path]:
    """The include folders of one installation, that of cuda_fp16.h first. Empty when there is none."""
    found = [folders for folders in map(_folders_in, installations()) if folders]
    matching = [folders for folders in found if _release_in(folders[0]) == _torch_release()]
    return next(iter(matching or found), [])


def release() -> int | None:
    """The major CUDA release to compile with: torch's, or for a CPU build of torch that of the headers."""
    return _torch_release() or next(map(_release_in, include_folders()), None)


def installations() -> Iterator[list[Path]]:
    """Each place where CUDA may be installed, as the folders that hold its include/ and lib/."""
    # One release's wheels may be spread over sys.path: torch's in the system, ours in a virtual environment.
    sites = [site for entry in sys.path if (site := Path(entry).absolute() / "nvidia").is_dir()]
    for name in sorted({root.name for site in sites for root in site.glob("cu[0-9]*")}, reverse=True):
        yield [site / name for site in sites]
    yield [site / name for site in sites for name in _CUDA_12_WHEELS]
    for prefix in (sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if prefix:
            yield from ([root] for root in sorted(Path(prefix).glob("targets/*")))
            yield [Path(prefix)]


def _folders_in(roots: list[Path]) -> list[Path]:
    folders = [path for root in roots for path in (root / "include", root / "include/cccl") if path.is_dir()]
    runtime = next((folder for folder in folders if (folder / "cuda_fp16.h").is_file()), None)
    return sorted(folders, key=lambda folder: folder != runtime) if runtime else []


def _torch_release() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _release_in(include: Path) -> int | None:
    header = include / "cuda_runtime_api.h"
    found = header.is_file() and re.search(rb"#define CUDART_VERSION\s+(\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None
