"""Compile and link with the machine's C++ compiler, keeping the results in the build cache."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from opbench import sources
from opbench.jit import header_search, listings
from opbench.jit.cache import cached
from opbench.jit.errors import BuildError, CompileError
from opbench.jit.inputs import Inputs

_WRITES_RULES = re.compile(r"-MM?D|-MP|-M[FTQ].*|-Wp,-MM?D,.*")
_IN_A_MESSAGE = re.compile(r"^(?:(?:In file included| +) from )?(/[^:\n]+):\d+", re.MULTILINE)


def find_compiler() -> tuple[str, ...]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]}, which was not found")
        return tuple(chosen)
    for name in ("g++", "c++", "clang++"):
        if found := shutil.which(name):
            return (found,)
    raise BuildError("no C++ compiler was found: install g++, or set CXX")


def version() -> str:
    return _run("the compiler's test", [*find_compiler(), "--version"]).stdout.partition("\n")[0]


def cpu_flags() -> list[str]:
    """Options that select the instruction set: this CPU's, unless OPBENCH_CPU_FLAGS says otherwise."""
    if (chosen := os.environ.get("OPBENCH_CPU_FLAGS")) is not None:
        return shlex.split(chosen)
    return ["-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"]


def compile_library(name: str, text: str, flags: Sequence[str]) -> Path:
    compiler = find_compiler()
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", *flags]

    def build(output: Path) -> Inputs:
        source = output.with_suffix(".cpp")
        source.write_text(text, encoding="utf-8")
        return link(name, [*compiler, str(source), *flags], output)

    machine = tuple(flag for flag in flags if flag.startswith("-m"))
    key = [text, *flags, *compiler, _fingerprint(compiler, machine), *listings.search_variables()]
    return cached(name, key, ".so", build).path


def link(name: str, command: Sequence[str], library: Path, folder: Path = Path()) -> Inputs:
    """Make a shared library with a command that names its sources and objects. It runs in `folder`."""
    try:
        trace = _run(name, [*command, "-shared", listings.TRACE_LINKER, "-o", str(library)], folder).stdout
    except CompileError as error:  # where it cannot even list its headers, its messages name some
        named = (folder / file for file in _IN_A_MESSAGE.findall(str(error)))
        sources.note([*_preprocessed(command, folder).read, *named])
        raise
    return _preprocessed(command, folder) | listings.linked(trace, command, folder)


def _preprocessed(command: Sequence[str], folder: Path) -> Inputs:
    """What a command reads before it links. This is a run of its own, as `-MD` lists only the last source."""
    kept = [
        word
        for before, word in pairwise(["", *command])
        if not (_WRITES_RULES.fullmatch(word) or before in ("-MF", "-MT", "-MQ"))
    ]
    try:
        done = _run("the list of headers", [*kept, "-M", "-v", "-w"], folder, LC_ALL="C")
    except CompileError:
        return Inputs(is_complete=False)
    read = {str(folder / name) for name in listings.prerequisites(done.stdout)}
    searched = [str(folder / name) for name in listings.include_folders(done.stderr)]
    return (
        header_search.around(read, searched) | listings.named(kept, folder) | Inputs(is_complete=bool(read))
    )


@functools.cache
def _fingerprint(compiler: tuple[str, ...], machine_flags: tuple[str, ...]) -> str:
    """The compiler's predefined macros, which name its version and what `-march=native` means here."""
    macros = _run("the compiler's test", [*compiler, *machine_flags, "-dM", "-E", "-x", "c++", os.devnull])
    return "\n".join(sorted(macros.stdout.splitlines()))


def _run(
    name: str, command: Sequence[str], folder: Path | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",  # it prints paths
            env=os.environ | variables,
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        message = done.stderr.strip().encode(errors="replace").decode()
        message = message or f"{command[0]} exited with status {done.returncode}"
        raise CompileError(f"{name} did not compile:\n{message}")
    return done


def entry_point(index: int, function: str) -> str:
    """C++ that exports `function` as `opbench_entry_<index>`, taking packed arguments."""
    return (
        f'extern "C" __attribute__((visibility("default"))) const char* opbench_entry_{index}'
        f"(const char* slots) {{ return opbench_abi::call(&{function}, slots); }}\n"
    )
