"""Find nvcc, and turn an extension's options into the commands that build it for the emulator."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from opbench.jit import cuda_headers, host_compiler
from opbench.jit.errors import BuildError, CompileError, Unsupported

TORCH = Path(torch.__file__).parent
INCLUDE = Path(__file__).parent / "include"
_MOST_SECONDS = 1800  # of one command
_OLDEST_RELEASE = 12  # the first with C++20
_REMEDY = "install it with `pip install 'opbench[nvcc]'`"

# Options of nvcc that choose the target or the form of the output, which the emulator dictates.
_DROPPED = re.compile(r"-O\d|-G|--device-debug|-dlto|-dc|--device-c|-lineinfo|--generate-line-info")
_DROPPED_WITH_VALUE = re.compile(
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code|-rdc|--relocatable-device-code"
    r"|-O|--optimize|-Xfatbin|--fatbin-options|--?compress-mode|--?default-stream|--?cudart)(=.*)?"
)
_CUDA_LIBRARY = re.compile(r"-l(cu(da|blas|dnn|fft|rand|solver|sparse|tensor)|nv|nccl|c10_cuda|torch_cuda).*")


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: str
    folders: tuple[Path, ...]  # of CUDA's headers


@functools.cache
def find_nvcc() -> Nvcc:
    """That of NVIDIA's wheel, or else of a toolkit. Raises Unsupported if there is none."""
    places = [(root / "bin" / "nvcc", roots) for roots in cuda_headers.installations() for root in roots]
    if on_path := shutil.which("nvcc"):
        places.append((Path(on_path), []))
    for path, roots in places:
        version = run([str(path), "--version"]) if path.is_file() else ""
        if (release := re.search(r"release (\d+)", version)) and int(release[1]) >= _OLDEST_RELEASE:
            return Nvcc(str(path), version, _header_folders(path, roots))
    raise Unsupported(f"a CUDA extension without nvcc {_OLDEST_RELEASE} or later ({_REMEDY})")


@functools.cache
def targets() -> list[str]:
    """The architectures for which nvcc makes machine code, such as "sm_90"."""
    return run([find_nvcc().path, "--list-gpu-code"]).split()


def _header_folders(nvcc: Path, roots: Sequence[Path]) -> tuple[Path, ...]:
    """The folders that nvcc uses, and those of the release's other wheels, which may lie elsewhere."""
    plan = run([str(nvcc), "--dryrun", "-ccbin", _host_compiler(), "-c", "any.cu"])
    named = shlex.split(" ".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", plan, re.MULTILINE)))
    folders = [Path(word.removeprefix("-I")) for word in named if word != "-isystem"]
    folders += [root / name for root in roots for name in ("include", "include/cccl")]
    return tuple(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def _host_compiler() -> str:
    """Its program alone, without a wrapper such as ccache or the options in CXX."""
    return [word for word in host_compiler.find_compiler() if not word.startswith("-")][-1]


def _system_folders(folders: Iterable[Path | str]) -> tuple[str, ...]:
    return tuple(word for folder in folders for word in ("-isystem", str(folder)))


def host_command(flags: Sequence[str]) -> list[str]:
    """The command that compiles C++, but for its input and output. Optimising would only cost time."""
    return [*host_compiler.find_compiler(), "-std=c++20", "-fPIC", *flags, *_common_flags(), "-O0", "-g0"]


def cuda_command(flags: Sequence[str], capability: int | str, assemble: bool = False) -> list[str]:
    """The command that compiles CUDA to host code with PTX in it as plain text, or else machine code."""
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

    flags = _without_targets(flags)
    defaults = {
        ("-std", "--std"): ["-std=c++20"],
        ("-ccbin", "--compiler-bindir"): [
            "-ccbin",
            os.environ.get("CC") or _host_compiler(),
        ],
    }
    for names, default in defaults.items():
        flags += [] if any(flag.startswith(names) for flag in flags) else default
    code = f"{'sm' if assemble else 'compute'}_{capability}"
    target = [f"-arch=compute_{capability}", f"-code={code}", "--no-compress", "-lineinfo"]
    return [
        find_nvcc().path,
        *COMMON_NVCC_FLAGS,
        *flags,
        *_common_flags(),
        *target,
        "-Xcompiler=-fPIC,-O0,-g0",
    ]


def link_flags(flags: Sequence[str]) -> list[str]:
    """Options that link to torch's CPU libraries alone, and bind CUDA's functions to their stand-ins."""
    own = [flag for flag in flags if not _CUDA_LIBRARY.fullmatch(flag)]
    libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    return ["-fPIC", "-Wl,-Bsymbolic-functions", *own, *libraries]


def _common_flags() -> list[str]:
    headers = TORCH / "include"
    python = sysconfig.get_path("include", scheme="posix_prefix")
    return [
        *("-w", "-DTORCH_API_INCLUDE_EXTENSION_H"),
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",  # which a CPU build of torch lacks
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *_system_folders([headers, headers / "torch/csrc/api/include", python]),
        *_system_folders([*find_nvcc().folders, INCLUDE / "libraries"]),
    ]


def _without_targets(flags: Sequence[str]) -> list[str]:
    kept, words = [], iter(flags)
    for word in words:
        if dropped := _DROPPED_WITH_VALUE.fullmatch(word):
            if not dropped[2]:
                next(words, None)
        elif not _DROPPED.fullmatch(word):
            kept.append(word)
            if re.fullmatch(r"-X[a-z]+|--[a-z]+-options", word):  # the next word is another tool's
                kept.append(next(words, ""))
    return kept


def run(command: Sequence[str], folder: Path | None = None) -> str:
    """What the command prints. Raises CompileError with that if it fails."""
    hidden = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")  # they may name a target
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | {"LC_ALL": "C"}
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment | ({"TMPDIR": str(folder)} if folder else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"no end after {_MOST_SECONDS} s"
        raise BuildError(f"cannot run {command[0]}: {reason}") from error
    if done.returncode:
        raise CompileError(done.stdout.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
