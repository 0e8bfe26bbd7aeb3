"""Reduce a .cu file to the code that its kernel needs, since NVRTC rejects host code.

Host functions and variables are overwritten with spaces, and so is every declaration that no chain of
names leads to from the kernel. Lines and columns stay as they were.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from opbench.jit import device_includes
from opbench.jit.declarations import Declaration, declarations
from opbench.jit.errors import CompileError
from opbench.jit.source import LINE_MARK, flag_values
from opbench.jit.tokens import Token, expand, split_directive, tokenize

DEFAULT_DEVICE = ("--device-as-default-execution-space", "-default-device")

_Result = TypeVar("_Result")
_INCLUDE_LEVELS = 3  # how deep headers from `-I` are written out
# The last form is a library's macro, such as CUTLASS_DEVICE.
_ON_DEVICE = re.compile(r"__(global|device|constant|shared|managed)__|[A-Z_][A-Z\d_]*_DEVICE(_INLINE)?")
_HOST_NAMESPACES = ("at", "c10", "torch", "thrust")
_CALLED_UNNAMED = ("begin", "end", "get", "swap")  # by range-for, structured bindings and libraries
_BRANCHES = ("if", "ifdef", "ifndef", "elif", "else")
_STATEMENT_PRAGMA = re.compile(r"unroll|omp|nv_exec_check_disable|hd_warning_disable")
_ERROR = re.compile(r"^(.+)\((\d+)\): error(?: #[\w-]+)?: (.*)", re.MULTILINE)


def compile_device_code(
    text: str,
    functions: Sequence[str],
    flags: Sequence[str],
    compile_text: Callable[[str], _Result],
    to_ptx: Callable[[str], str],
) -> _Result:
    """What `compile_text` gives for the part of `text` that the kernels in `functions` need.

    `to_ptx` compiles a text that has no kernel, to learn which `#if` hold. Both raise CompileError.
    """
    for _ in range(_INCLUDE_LEVELS):
        try:
            return _DeviceCode(text, functions, flags, to_ptx).compile(compile_text)
        except CompileError as error:
            longer = device_includes.with_rejected_headers(text, str(error), flags)
            if longer == text:
                raise
            text = longer
    return _DeviceCode(text, functions, flags, to_ptx).compile(compile_text)


class _DeviceCode:
    def __init__(
        self, text: str, functions: Sequence[str], flags: Sequence[str], to_ptx: Callable[[str], str]
    ) -> None:
        self._text, self._flags = text, flags
        self._roots = {token.text for function in functions for token in tokenize(function)}
        self._kernels = {function.split("<")[0].split("::")[-1].strip() for function in functions}
        self._tokens = self._active(tokenize(text), to_ptx)
        defines = [
            f"#define {value.replace('=', ' ', 1)}" for value in flag_values(flags, "-D", "--define-macro")
        ]
        self._code = expand([*(Token(define, 0, True) for define in defines), *self._tokens])
        self._words = [token.text for token in self._code]
        self._all = declarations(self._words)
        self._declared = {name for item in self._all for name in item.names}
        self._device_names = {name for item in self._all if self._on_device(item) for name in item.names}
        self._usable = self._without_host_overloads([item for item in self._all if not self._is_host(item)])
        self._rejected_names: set[str] = set()
        self._own_names: set[str] = set()  # which the prelude must leave to the source

    def compile(self, compile_text: Callable[[str], _Result]) -> _Result:
        logs = []
        while True:
            try:
                return compile_text(self._reduced())
            except CompileError as error:
                logs.append(str(error))
            if not self._drop_rejected(logs[-1]):
                # If the kernel misses a declaration that was rejected, the first log has the cause.
                missed = self._rejected_names.intersection(re.findall(r"\w+", logs[-1]))
                log = logs[0 if missed else -1]
                raise CompileError(log + self._notes(log))

    def _reduced(self) -> str:
        needed = self._needed()
        dropped = {index for item in self._all for index in item.span}
        dropped -= {index for item in needed for index in self._device_part(item)}
        words = {word for index, word in enumerate(self._words) if index not in dropped} | self._roots
        own = self._own_names | {name for item in needed if item.kind == "class" for name in item.names}
        return device_includes.prelude(words, own) + self._overwritten(dropped)

    def _drop_rejected(self, log: str) -> bool:
        """Leave out what the compiler rejected, where that cannot change the kernel. False if there is none.

        A name that the kernel uses may be shared by a host type or constant, which is then kept needlessly.
        """
        places = {
            (file, int(line)) for file, line, what in _ERROR.findall(log) if "assertion failed" not in what
        }
        needed, place_of = self._needed(), self._places()
        rejected = [
            item for item in needed if any(place_of[self._code[i].start] in places for i in item.span)
        ]
        words = set(self._words)
        for name in {name for item in rejected for name in item.names} - self._own_names:
            if device_includes.prelude(words, {name}) != device_includes.prelude(words):
                self._own_names |= {name for item in rejected for name in item.names}
                return True
        counts = Counter(name for item in needed for name in item.names)
        spare = [
            item
            for item in rejected
            if not any(_ON_DEVICE.fullmatch(self._words[index]) for index in item.span)
            and all(counts[name] == 1 for name in item.names)
        ]
        self._usable = [item for item in self._usable if item not in spare]
        self._rejected_names |= {name for item in spare for name in item.names}
        return bool(spare)

    def _notes(self, log: str) -> str:
        """Lines that say what was left out, for a log that may miss it."""
        undefined = set(re.findall(r'identifier "(\w+)" is undefined', log))
        host = {name for item in self._all if self._is_host(item) for name in item.names}
        notes = [
            f"{name} is host code: it has no __device__ or __global__" for name in sorted(undefined & host)
        ]
        headers = {header for token in self._tokens if (header := self._unreadable(token)) and "." in header}
        headers -= set(device_includes.stand_ins())
        if headers and (undefined - host or re.search("namespace name|not a template|has no member", log)):
            notes.append(
                f"these headers are missing or for the host, and were left out: {', '.join(sorted(headers))}"
            )
        return "".join(f"\nnote: {note}" for note in notes)

    def _active(self, tokens: list[Token], to_ptx: Callable[[str], str]) -> list[Token]:
        """The tokens outside false branches: the directives are compiled with a variable in each branch."""
        directives = [(token, *split_directive(token)) for token in tokens if token.directive]
        conditions = " ".join(rest for _, keyword, rest in directives if keyword in _BRANCHES)
        # These take seconds to read.
        skipped = (
            () if re.search("CUB|CCCL|LIBCU|_CG", conditions) else ("cub/", "cuda/", "cooperative_groups")
        )
        lines, place_of = [device_includes.prelude()], self._places(tokens)
        for token, keyword, rest in directives:
            if keyword in ("line", "pragma") or self._unreadable(token):
                continue
            if keyword != "include" or not rest[1:].startswith(skipped):
                lines += ['#line {1} "{0}"'.format(*place_of[token.start]), token.text]
            if keyword in _BRANCHES:
                lines.append(f"__device__ int opbench_branch_{token.start};")
        taken = set(map(int, re.findall(r"opbench_branch_(\d+)", to_ptx("\n".join(lines) + "\n"))))
        active, branches = [], [True]
        for token in tokens:
            keyword = split_directive(token)[0]
            if keyword in ("elif", "else", "endif"):
                branches.pop()
            if keyword in _BRANCHES:
                branches.append(token.start in taken)
            elif branches[-1]:
                active.append(token)
        return active

    def _unreadable(self, token: Token) -> str | None:
        """The header that a token includes, if it is to be left out."""
        keyword, rest = split_directive(token)
        header = re.match(r'[<"]([^>"]+)', rest) if keyword == "include" else None
        return header[1] if header and not device_includes.is_readable(header[1], self._flags) else None

    def _places(self, tokens: list[Token] | None = None) -> dict[int, tuple[str, int]]:
        """The file and line of each token, by its offset."""
        places, file, line, offset = {}, "kernel.cu", 1, 0
        for token in self._tokens if tokens is None else tokens:
            line += self._text.count("\n", offset, token.start)
            offset = token.start
            places[offset] = file, line
            if token.directive and (mark := LINE_MARK.match(token.text)):
                file, line = mark[2], int(mark[1]) - 1
        return places

    def _head(self, item: Declaration) -> list[str]:
        return self._words[item.head.start : item.head.stop]

    def _on_device(self, item: Declaration) -> bool:
        return any(map(_ON_DEVICE.fullmatch, self._head(item)))

    def _is_host(self, item: Declaration, member: bool = False) -> bool:
        head = self._head(item)
        if head[:2] == ["extern", "template"] or (head[:1] == ["template"] and head[1:2] != ["<"]):
            return True  # an explicit instantiation, which only a launcher needs
        if self._on_device(item) or item.kind == "class":
            return False
        if "__host__" in head:
            return True
        if "constexpr" in head or not set(DEFAULT_DEVICE).isdisjoint(self._flags):
            return False
        if item.kind == "other":
            not_variables = {
                "const",
                "typedef",
                "using",
                "namespace",
                "static_assert",
                "struct",
                "class",
                "union",
                "enum",
            }
            return not member and not_variables.isdisjoint(head)
        if head[:3] == ["template", "<", ">"]:  # which runs where its template does
            return item.names.isdisjoint(self._device_names)
        # These members shape the class, or serve a type trait.
        is_trait = head[0] == "template" and self._words[item.span[-1]] == ";"
        return not (
            member and (is_trait or not {"virtual", "override", "default", "delete"}.isdisjoint(head))
        )

    def _has_host_type(self, item: Declaration) -> bool:
        """Whether its head names a type such as `at::Half`, from a header that was left out."""
        paths = re.findall(r"\b(\w+)(?: :: (\w+))+", " ".join(self._head(item)))
        return any(first in _HOST_NAMESPACES and last not in self._declared for first, last in paths)

    def _without_host_overloads(self, items: list[Declaration]) -> list[Declaration]:
        """Drop overloads and specialisations for host types. A sole one stays, for its error to be seen."""
        plain = {item for item in items if not self._has_host_type(item)}
        names = {name for item in plain for name in item.names}
        return [item for item in items if item in plain or not item.names <= names]

    def _device_part(self, item: Declaration) -> Iterator[int]:
        """The indices of a declaration's tokens, without those of its host member functions."""
        index = item.span.start
        for member in item.members:
            yield from range(index, member.span.start)
            if not (
                self._is_host(member, True) or (member.kind == "function" and self._has_host_type(member))
            ):
                yield from self._device_part(member)
            index = member.span.stop
        yield from range(index, item.span.stop)

    def _needed(self) -> list[Declaration]:
        """The declarations that the kernels name, directly or not, and those that take effect unnamed."""
        by_name = defaultdict(list)
        for item in self._usable:
            if "__global__" not in self._head(item) or item.names & self._kernels:
                for name in item.names:
                    by_name[name].append(item)
        if not self._kernels <= by_name.keys():  # a syntax error may hide them, and the compiler must see it
            return self._usable
        # A specialisation of a library's template is used by the library.
        templates = {name for item in self._all if not item.specialises for name in item.names}
        pending = [
            item
            for item in self._usable
            if not item.names or (item.specialises and not item.names & templates)
        ]
        pending += [item for name in (*self._roots, *_CALLED_UNNAMED) for item in by_name.pop(name, ())]
        needed = set(pending)
        while pending:
            words = {self._words[index] for index in self._device_part(pending.pop())}
            reached = {item for word in words for item in by_name.pop(word, ())} - needed
            needed |= reached
            pending += reached
        return [item for item in self._usable if item in needed]

    def _overwritten(self, dropped: set[int]) -> str:
        """The text without the dropped tokens, their pragmas and the headers that cannot be read."""
        expansions = defaultdict(list)
        for index, token in enumerate(self._code):
            expansions[token.start].append(index)
        starts = list(expansions)
        words = dict.fromkeys(dropped, "")  # what replaces a token
        for item in self._usable:
            if self._head(item) == ["using", "namespace", "std"]:
                words.setdefault(item.head[-1], "opbench_std")
        touched = {self._code[index].start for index in words}

        def edits() -> Iterator[tuple[Token, str]]:
            for token in self._tokens:
                keyword, rest = split_directive(token)
                position = bisect_right(starts, token.start)
                if token.directive:
                    is_orphan = keyword == "pragma" and touched.intersection(starts[position : position + 1])
                    if self._unreadable(token) or (is_orphan and _STATEMENT_PRAGMA.match(rest)):
                        yield token, ""
                elif position and starts[position - 1] in touched:
                    # A macro may define both a kernel and its launcher: the part that stays is written out.
                    indices = expansions.get(token.start, ())
                    yield (
                        token,
                        " ".join(filter(None, (words.get(index, self._words[index]) for index in indices))),
                    )

        return _replace(self._text, edits())


def _replace(text: str, edits: Iterable[tuple[Token, str]]) -> str:
    """Put each replacement in its token's place, and blank the token."""
    parts, offset = [], 0
    for token, replacement in edits:
        parts += [text[offset : token.start], replacement, re.sub(r"[^\n]", " ", token.text)]
        offset = token.start + len(token.text)
    return "".join([*parts, text[offset:]])
