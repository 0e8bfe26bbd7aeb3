"""Where a compiler may look for headers, judging by the directives in the files, whatever their `#if`."""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from opbench.jit.inputs import Inputs

_NAMED = (
    re.compile(r'#[ \t]*(?:include_next|include|import|embed)[ \t]*(["<])([^">\n]+)'),
    re.compile(r'__has_include(?:_next)?\s*\(\s*(["<])([^">\n]+)'),
)
_BY_MACRO = re.compile(r'^[ \t]*#[ \t]*include(?:_next)?\b[ \t]*[^\s"<].*', re.MULTILINE)
_DEFINITION = re.compile(r"#[ \t]*define\b(?:.*\\\n)*.*")
_BINARY = re.compile(r'\.incbin\s*\\?"([^"\\\n]+)')  # the assembler reads it, and no compiler lists it


def around(read: Collection[str], folders: Sequence[str]) -> Inputs:
    """The headers and sources that a compiler has listed, and each place where a new file would hide one."""
    names, sought, unlisted = set[str](), set[str](), set[str]()
    for path in read:
        text = _text(path)
        for name, is_quoted in _included(text):
            names.add(name)
            if is_quoted:
                sought.add(_join(path.rpartition("/")[0], name))
        unlisted.update(_join(folder, name) for name in _BINARY.findall(text) for folder in ("", *folders))
        unlisted.add(f"{path}.gch")
        # For a name that a macro gave.
        names.update(path[len(folder) + 1 :] for folder in folders if path.startswith(f"{folder}/"))
    sought.update(_join(folder, name) for folder in folders for name in names)
    # GCC and nvcc may list a link's target in place of the link.
    identities = set(map(_identity, read)) - {None}
    aliases = {path for path in sought if _identity(path) in identities}
    return Inputs({*read, *aliases, *filter(_identity, unlisted)}, sought)


def reachable(texts: Iterable[str], folders: Sequence[str], libraries: Sequence[str]) -> Inputs:
    """Every file that `texts` could include, for a compiler that lists none.

    Where a macro names a header, that is every file in `folders` with an ending that some macro mentions.
    The macros of `libraries` are taken to name none.
    """
    inputs, scanned, own_texts = Inputs(), set[tuple[str, str]](), list(texts)
    everywhere, real = [*folders, *libraries], functools.cache(os.path.realpath)
    of_libraries = tuple(f"{folder}/" for folder in libraries)

    def places(text: str, near: Sequence[str]) -> Iterator[str]:
        for name, is_quoted in _included(text):
            yield from (_join(folder, name) for folder in ([*near, *everywhere] if is_quoted else everywhere))

    def follow(pending: list[str]) -> None:
        while pending:
            if (path := pending.pop()) in inputs.sought:
                continue
            inputs.sought.add(path)
            if not _identity(path):
                continue
            inputs.read.add(path)
            folder, name = os.path.split(path)
            if (real(folder), name) not in scanned:
                scanned.add((real(folder), name))
                text = _text(path)
                own_texts.extend([] if path.startswith(of_libraries) else [text])
                target = [str(Path(path).resolve().parent)] if Path(path).is_symlink() else []
                pending += places(text, [folder, *target])

    follow([path for text in own_texts for path in places(text, [""])])
    if any(map(_BY_MACRO.search, own_texts)):
        macros = "\n".join(line for text in own_texts for line in _DEFINITION.findall(text))
        macros += "\n".join(line for text in own_texts for line in _BY_MACRO.findall(text))
        endings = set(re.findall(r"\w+", macros))
        literal = [
            _join(each, name) for name in re.findall(r'"([^"\s]+)"', macros) for each in ("", *folders)
        ]
        follow([*literal, *(path for path in _walk(folders) if re.split(r"[./]", path)[-1] in endings)])
    return inputs


def _included(text: str) -> set[tuple[str, bool]]:
    """Each header that `text` names, and whether it does so in quotes."""
    return {(name, mark == '"') for pattern in _NAMED for mark, name in pattern.findall(text)}


def _walk(folders: Iterable[str]) -> Iterator[str]:
    """The files below `folders`, through links, but for those in hidden folders."""
    seen = set()
    for top in folders:
        for folder, inner, names in os.walk(top, followlinks=True):
            is_new = (real := os.path.realpath(folder)) not in seen
            seen.add(real)
            inner[:] = [name for name in inner if is_new and not name.startswith(".")]
            yield from (_join(folder, name) for name in names)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and not name.startswith("/") else name


def _identity(path: str) -> tuple[int, int] | None:
    """What all the paths of one file share. None for what is no file."""
    if "\0" in path or not os.access(path, os.R_OK) or not Path(path).is_file():
        return None
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def _text(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""
