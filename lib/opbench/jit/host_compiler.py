"""Compile and link with the machine's C++ compiler, keeping the results in the build cache."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opbench.jit.cache import cached
from opbench.jit.errors import BuildError, CompileError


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
    return _run("the compiler's test", [*find_compiler(), "--version"]).partition("\n")[0]


def cpu_flags() -> list[str]:
    """Options that select the instruction set: this CPU's, unless OPBENCH_CPU_FLAGS says otherwise."""
    if (chosen := os.environ.get("OPBENCH_CPU_FLAGS")) is not None:
        return shlex.split(chosen)
    return ["-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"]


def compile_library(name: str, text: str, flags: Sequence[str]) -> Path:
    compiler = find_compiler()
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", *flags, "-shared"]

    def build(output: Path) -> None:
        source = output.with_suffix(".cpp")
        source.write_text(text, encoding="utf-8")
        _run(name, [*compiler, str(source), *flags, "-o", str(output)])

    machine = tuple(flag for flag in flags if flag.startswith("-m"))
    return cached(name, [text, *flags, *compiler[1:], _fingerprint(compiler, machine)], ".so", build)


@functools.cache
def _fingerprint(compiler: tuple[str, ...], machine_flags: tuple[str, ...]) -> str:
    """The compiler's predefined macros, which name its version and what `-march=native` means here."""
    macros = _run("the compiler's test", [*compiler, *machine_flags, "-dM", "-E", "-x", "c++", os.devnull])
    return "\n".join(sorted(macros.splitlines()))


def _run(name: str, command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        message = done.stderr.strip() or f"{command[0]} exited with status {done.returncode}"
        raise CompileError(f"{name} did not compile:\n{message}")
    return done.stdout


def entry_point(index: int, function: str) -> str:
    """C++ that exports `function` as `opbench_entry_<index>`, taking packed arguments."""
    return (
        f'extern "C" __attribute__((visibility("default"))) const char* opbench_entry_{index}'
        f"(const char* slots) {{ return opbench_abi::call(&{function}, slots); }}\n"
    )
