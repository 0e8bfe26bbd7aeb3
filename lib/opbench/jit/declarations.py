"""Split C++ tokens into declarations, and find the names that each one declares."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CLASS_KEYS = ("struct", "class", "union", "enum")
# Words whose parentheses are not a parameter list.
_ATTRIBUTE = re.compile(r"__\w+__|__declspec|alignas|decltype|noexcept|requires|explicit")
_KEYWORDS = {*_CLASS_KEYS, "typedef", "template", "static", "const", "constexpr", "final", "unsigned", "int"}


@dataclass(eq=False)
class Declaration:
    span: range  # its tokens
    head: range  # those before its body or initializer
    kind: Literal["function", "class", "other"] = "other"
    names: set[str] = field(default_factory=set)  # unqualified; none for an operator or a using-directive
    specialises: bool = False  # whether it is a specialisation of a template
    members: list["Declaration"] = field(default_factory=list)


def declarations(words: list[str]) -> list[Declaration]:
    """The declarations at namespace scope, given the tokens of preprocessed code, well formed or not."""
    return list(_Scanner(words).scope(0, len(words)))


class _Scanner:
    def __init__(self, words: list[str]) -> None:
        self.words = [*words, "", ""]  # so that looking ahead or back never fails
        self.closers: dict[int, int] = {}
        opened: dict[str, list[int]] = {closer: [] for closer in _CLOSERS.values()}
        for index, word in enumerate(words):
            if word in _CLOSERS:
                opened[_CLOSERS[word]].append(index)
                if word == "{":  # an unclosed brace takes in the rest; an unclosed parenthesis nothing
                    self.closers[index] = len(words)
            elif opened.get(word):
                self.closers[opened[word].pop()] = index

    def scope(self, index: int, stop: int) -> Iterator[Declaration]:
        words = self.words
        while index < stop:
            if words[index] in ("public", "private", "protected") and words[index + 1] == ":":
                index += 2
            elif words[index] in (";", "}"):
                index += 1
            elif (brace := self._namespace_brace(index)) is not None:
                index = brace + 1
            else:
                declaration = self._macro_call(index, stop) or self._declaration(index, stop)
                yield declaration
                index = declaration.span.stop

    def _namespace_brace(self, index: int) -> int | None:
        words = self.words
        if words[index] == "extern" and words[index + 1].startswith('"'):
            index += 2
        elif words[index + (words[index] == "inline")] == "namespace":
            while words[index].isidentifier() or words[index] == "::":
                index += 1
        else:
            return None
        return index if words[index] == "{" else None

    def _macro_call(self, start: int, stop: int) -> Declaration | None:
        """A call of a macro from a header that was not read, which needs no semicolon."""
        if not (self.words[start].isupper() and self.words[start + 1] == "("):
            return None
        end = self._after(start + 1, stop)
        if not self.words[end].isidentifier() or self.words[end] in ("const", "noexcept"):
            return None
        return Declaration(range(start, end), range(start, end), "function", {self.words[start]})

    def _after(self, index: int, stop: int) -> int:
        """The index after a token, or after the brackets or template arguments that it opens."""
        if self.words[index] == "<" and self.words[index - 1].isidentifier():
            depth, inner = 0, index
            while inner < stop and self.words[inner] not in (";", "{"):
                depth += (self.words[inner] == "<") - (self.words[inner] == ">")
                inner = self.closers.get(inner, inner) + 1
                if not depth:
                    return min(inner, stop)
        return min(self.closers.get(index, index) + 1, stop)

    def _declaration(self, start: int, stop: int) -> Declaration:
        words = self.words
        found = Declaration(range(0), range(0))
        index, name, head_stop = start, "", None
        is_class = in_value = in_bases = False
        while index < stop and words[index] != ";":
            word, after = words[index], self._after(index, stop)
            if found.kind == "function":
                in_bases |= word == ":"
                initialises_member = in_bases and words[index - 1] not in (")", "}", "...")
                if word == "{" and not initialises_member:
                    found.span, found.head = range(start, after), range(start, index)
                    return found
            elif in_value:
                in_value = word != ","
                if words[start] == "template" and word in ("__global__", "__device__", "struct"):
                    # That `=` was in template parameters, which a `<` of comparison kept from being skipped.
                    found.names, in_value, head_stop, after = set(), False, None, index
            elif word == "{" and is_class and found.kind != "class":
                found.kind, head_stop, in_bases = "class", index, False
                found.names |= {name}
                if "enum" in words[start:index]:
                    found.names |= {words[i] for i in range(index + 1, after) if words[i - 1] in ("{", ",")}
                else:
                    found.members = list(self.scope(index + 1, after - 1))
            elif in_bases:
                pass
            elif word == "operator":
                found.kind = "function"
            elif word == "(" and not _ATTRIBUTE.fullmatch(words[index - 1]):
                if words[index + 1] in ("*", "&"):  # a pointer to a function or an array
                    found.names |= {inner for inner in words[index:after] if inner.isidentifier()}
                    name, after = "", self._after(after, stop) if words[after] == "(" else after
                else:
                    found.names |= {name}
                    if words[start] != "typedef" and not re.match(r"[-\d.\"']", words[index + 1]):
                        found.kind = "function"
            elif word in ("=", ",", "{"):
                found.names |= {name}
                in_value, head_stop = word == "=", head_stop or index
            elif word == "<":
                found.specialises |= words[start] == "template" and words[after] in (
                    "(",
                    "{",
                    ":",
                    "=",
                    "final",
                )
            elif word.isidentifier() and word not in _KEYWORDS and not _ATTRIBUTE.fullmatch(word):
                name = word
            else:
                is_class |= word in _CLASS_KEYS
                in_bases = is_class and word == ":"
            index = after
        if found.kind != "function":
            found.names |= {name}
        found.names = {name for name in found.names if name.isidentifier()} - _KEYWORDS
        if words[start] == "static_assert" or words[start : start + 2] == ["using", "namespace"]:
            found.kind, found.names = "other", set()
        found.span, found.head = range(start, min(index + 1, stop)), range(start, head_stop or index)
        return found
