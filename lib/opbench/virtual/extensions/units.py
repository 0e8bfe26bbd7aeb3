"""Compile one source file into the build cache."""

import functools
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from opbench.jit import header_search, host_compiler, listings
from opbench.jit.cache import Build, cached
from opbench.jit.errors import CompileError
from opbench.jit.inputs import Inputs
from opbench.virtual.extensions import toolchain

INLINE_NAME = "source"  # in messages about a source string; jit/origin.py translates it
_OBJECT, _ERROR = "unit.o", "error.txt"  # in an archive
_ERROR_IN_SOURCE = re.compile(r"[\d)]: error\b")  # unlike a lack of memory or of a header, it will recur
_LIGHT_HEADERS = toolchain.INCLUDE / "light"
_NEEDS_ALL_HEADERS = re.compile(
    r"torch::(nn|autograd|jit|optim|fft|special|python)\b|<torch/(all|torch|python)\.h>"
)
_BINDS_TO_PYTHON = re.compile(r"py::|pybind11|PYBIND11")


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    is_inline: bool = False  # written by `load_inline`, so that its path means nothing

    @classmethod
    def read(cls, path: Path, is_inline: bool = False) -> "Source":
        return cls(path.absolute(), path.read_text(errors="replace"), is_inline)

    @property
    def is_cuda(self) -> bool:
        return self.path.suffix in (".cu", ".cuh")


def compile_unit(source: Source, command: Sequence[str]) -> Build:
    """An archive that holds the object file. Raises CompileError, which is cached too."""
    versions = [
        torch.__version__,
        str(torch.version.git_version),
        toolchain.find_nvcc().version,
        _host_version(),
    ]
    key = [source.text, source.path.name if source.is_inline else str(source.path), *command, *versions]
    key += listings.search_variables()
    archive = cached(source.path.name, key, ".zip", functools.partial(_build, source, command))
    with zipfile.ZipFile(archive.path) as members:
        if _ERROR in members.namelist():
            raise CompileError(members.read(_ERROR).decode())
    return archive


def extract_object(archive: Build, folder: Path) -> Path:
    with zipfile.ZipFile(archive.path) as members:
        return Path(members.extract(_OBJECT, folder / archive.path.stem))


def output(archive: Build) -> bytes:
    """The object file, or the PTX if the command had `-ptx`."""
    with zipfile.ZipFile(archive.path) as members:
        return members.read(_OBJECT)


_host_version = functools.cache(host_compiler.version)


def _build(source: Source, command: Sequence[str], archive: Path) -> Inputs:
    folder, path = archive.parent, source.path
    if source.is_inline:
        path = folder / path.name
        path.write_text(f'#line 1 "{INLINE_NAME}"\n{source.text}\n')
    phase = [] if "-ptx" in command else ["-c"]
    files = [*(["-x", "cu"] * source.is_cuda), *phase, str(path), "-o", _OBJECT, "-MD", "-MF", "unit.d"]
    message = ""
    try:
        if not _compiles_with_light_headers(source, [*command, *files], folder):
            (folder / "unit.d").unlink(missing_ok=True)
            toolchain.run([*command, *files], folder)
    except CompileError as error:
        message = str(error).replace(f"{folder}/", "")
        if not (_ERROR_IN_SOURCE.search(message) and (folder / "unit.d").exists()):
            raise CompileError(message) from None
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr(_ERROR if message else _OBJECT, message or (folder / _OBJECT).read_bytes())
    return _inputs(source, command, folder)


def _inputs(source: Source, command: Sequence[str], folder: Path) -> Inputs:
    names = listings.prerequisites(os.fsdecode((folder / "unit.d").read_bytes()))
    listed = {str(folder / name) for name in names}
    read = set(filter(os.path.isfile, listed))  # nvcc also lists the names in `#line`
    (folder / "empty.cpp").touch()
    verbose = "-Xcompiler=-v" if source.is_cuda else "-v"
    log = toolchain.run([*command, verbose, "-E", "empty.cpp", "-o", "empty.ii"], folder)
    searched = [str(folder / each) for each in listings.include_folders(log)]
    return header_search.around(read, searched) | listings.named(command, folder) | Inputs(sought=listed)


def _compiles_with_light_headers(source: Source, command: Sequence[str], folder: Path) -> bool:
    if "torch/extension.h" not in source.text or _NEEDS_ALL_HEADERS.search(source.text):
        return False
    binds = ["-DOPBENCH_BINDS_TO_PYTHON"] if _BINDS_TO_PYTHON.search(source.text) else []
    try:
        toolchain.run([*command, f"-I{_LIGHT_HEADERS}", *binds], folder)
    except CompileError:
        return False
    return True
