"""Read what GCC, Clang, nvcc and linkers say of the files that they read, and what their options name."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from opbench.jit.inputs import Inputs
from opbench.jit.source import flag_values

TRACE_LINKER = "-Wl,-t,-t"  # the second adds the members of archives, which a thin one keeps elsewhere

_SEARCH_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "SDKROOT"),
)


def search_variables() -> list[str]:
    """The settings of the environment that tell a compiler where to look, for a build's key."""
    return [f"{name}={os.environ[name]}" for name in _SEARCH_VARIABLES if name in os.environ]


def prerequisites(rules: str) -> set[str]:
    """The files in the rules for make that `-M` writes."""
    lists = re.findall(r"^.*?: (.*)", rules.replace("\\\n", " "), re.MULTILINE)
    words = re.findall(r"(?:\\[ \t]|[^ \t])+", " ".join(lists))
    return {re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word) for word in words}


def include_folders(log: str) -> list[str]:
    """The folders that `-v` says are searched for headers, and those that would be if they existed."""
    lists = re.findall(r"search starts here:\n((?: .*\n)*)", log)
    searched = [line[1:] for lines in lists for line in lines.splitlines()]
    ignored = re.findall(r'^ignoring (?:nonexistent|duplicate) directory "(.*)"', log, re.MULTILINE)
    return list(dict.fromkeys(folder.rstrip("/") or "/" for folder in (*searched, *ignored)))


def linked(trace: str, flags: Sequence[str], folder: Path = Path()) -> Inputs:
    """The files in the output of `TRACE_LINKER`, and each place where a new library would hide one.

    `folder` is the linker's working directory.
    """
    # A member is written as `archive(member)` or `(archive)member`, and a library as `-lname (path)` too.
    forms = (r"(.+)", r"(.+)\(.+\)", r"\((.+)\).+", r".+\((.+)\)")
    names = {name for form in forms for name in re.findall(f"^{form}$", trace, re.MULTILINE)}
    members = re.findall(r"^(.+)\((.+)\)$", trace, re.MULTILINE)
    names |= {str(Path(archive).parent / member) for archive, member in members}  # as lld has a thin one's
    words = _words(flags, folder)
    folders = [*flag_values(words, "-L", "--library-path"), *os.environ.get("LIBRARY_PATH", "").split(":")]
    libraries = [
        name[1:] if name.startswith(":") else f"lib{name}{ending}"
        for name in flag_values(words, "-l", "--library=")
        for ending in (".so", ".a", ".dylib")
    ]
    sought = {str(folder / each / library) for each in folders if each for library in libraries}
    return Inputs(_files(names, folder), sought, is_complete=bool(names))


def named(command: Sequence[str], folder: Path = Path()) -> Inputs:
    """The files that a command names, such as its program, response files, objects and linker scripts."""
    program = shutil.which(command[0]) or command[0]
    words = [word for word in _words([program, *command[1:]], folder) if not word.startswith("-D")]
    names = {name.removeprefix("@") for word in words for name in (word, word.partition("=")[2])}
    first = {str(folder / name) for name in flag_values(words, "-include", "-imacros")}  # sought here first
    return Inputs(_files(names, folder), first)


def _words(flags: Sequence[str], folder: Path, parents: tuple[str, ...] = ()) -> list[str]:
    """The flags, each followed by any that it passes to another tool or reads from a response file."""
    words = []
    for flag in flags:
        words.append(flag)
        if re.match(r"-W[alp],", flag):
            words += _words(flag.split(",")[1:], folder, parents)
        elif flag.startswith("@") and flag not in parents:
            with contextlib.suppress(OSError, ValueError):
                inner = shlex.split(os.fsdecode((folder / flag[1:]).read_bytes()))
                words += _words(inner, folder, (*parents, flag))
    return words


def _files(names: set[str], folder: Path) -> set[str]:
    return set(filter(os.path.isfile, (str(folder / name) for name in names)))
