"""Where the CUDA headers are: in NVIDIA's wheels, a conda environment or a toolkit."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path


def include_folders() -> list[Path]:
    """The folders of the first installation that has cuda_fp16.h. Empty when there is none."""
    for folder in _candidates():
        if (folder / "cuda_fp16.h").is_file():
            return [path for path in (folder, folder / "cccl") if path.is_dir()]
    return []


def version() -> str:
    """Changes when the headers do. For cache keys."""
    stats = [(folder / "cuda_fp16.h").stat() for folder in include_folders()[:1]]
    return " ".join(f"{stat.st_size} {stat.st_mtime_ns}" for stat in stats)


def _candidates() -> Iterator[Path]:
    for entry in sys.path:
        yield from sorted(Path(entry).absolute().glob("nvidia/cu[0-9]*/include"), reverse=True)
        yield Path(entry).absolute() / "nvidia/cuda_runtime/include"
    for root in (sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root:
            yield from sorted(Path(root).glob("targets/*/include"))
            yield Path(root) / "include"
