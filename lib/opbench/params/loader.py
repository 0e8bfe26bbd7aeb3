"""YAML or JSON text as plain data that remembers its lines.

Every scalar stays text, and the schema says what it means: YAML's own guesses read `no` as false,
`010` as 8 and `1e-6` as a string.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from opbench.errors import UsageError, find_name

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # after aliases are expanded
MAX_DEPTH = 20

Where = tuple[str | int, ...]

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NULLS = ("", "~", "null")


class Bare(str):
    """A scalar that was written without quotes."""


class Misplaced(UsageError):
    """A usage error that already says where it is."""


@dataclass
class Document:
    name: str  # for messages
    data: Any = None
    lines: dict[Where, int] = field(default_factory=dict)

    def error(self, where: Where, cause: str) -> Misplaced:
        known = (_folded(where[:length]) for length in range(len(where), -1, -1))
        line = self.lines.get(where) or next((self.lines[path] for path in known if path in self.lines), None)
        keys = ".".join(part for part in where if isinstance(part, str))
        parts = (f"{self.name}, line {line}" if line else self.name, keys, cause)
        return Misplaced(": ".join(part for part in parts if part))

    @contextmanager
    def at(self, *where: str | int) -> Iterator[None]:
        """A UsageError inside gets the file and line of this place."""
        try:
            yield
        except Misplaced:
            raise
        except UsageError as error:
            raise self.error(where, str(error)) from None

    def named(
        self, where: Where, given: Any, kind: str, known: Collection[str]
    ) -> Iterator[tuple[str, Where, Any]]:
        """The entries of a mapping whose keys must be `known` names."""
        if not isinstance(given, Mapping):
            raise self.error(where, f"expected values by {kind} ({', '.join(known)}), not {given!r:.60}")
        seen = set()
        for spelled, value in given.items():
            with self.at(*where, spelled):
                name = find_name(kind, spelled, known)
                if name in seen:
                    raise UsageError(f"duplicate key: {name!r} is already given")
            seen.add(name)
            yield name, (*where, spelled), value


def read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a params file")
    return parse(_decode(data, str(path)), str(path))


def parse(text: str, name: str) -> Document:
    text = _tidy(text)
    document = Document(name, lines={(): 1})
    try:
        _refuse_deep_nesting(text, name)
        roots = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, name) from None
    if len(roots) > 1:
        raise _at_node(name, roots[1], "a second YAML document starts here; a params file holds one")
    if roots:
        document.data = _Builder(document).build(roots[0], ())
    return document


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for bom, encoding in _BOMS if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8":  # an older Windows editor; names that this misreads are refused later
            return data.decode("cp1252", errors="replace")
        line = data[: error.start].count(b"\n") + 1
        raise Misplaced(f"{name}, line {line}: this is not valid {encoding}; save it as UTF-8") from None


def _tidy(text: str) -> str:
    text = re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    # Text pasted from a page brings no-break spaces, a code fence or // comments. Lines keep their numbers.
    text = re.sub(r"(?<![^\s:,-])\xa0", " ", text)
    text = re.sub(r"^(```\w*[ \t]*|[ \t]*// .*)$", "", text, flags=re.MULTILINE)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return text.replace("\t", " ")  # JSON allows tabs between values; YAML does not


def _refuse_deep_nesting(text: str, name: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _at_node(name, event, f"values are nested more than {MAX_DEPTH} deep")


def _syntax_error(error: yaml.YAMLError, text: str, name: str) -> Misplaced:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return Misplaced(
            f"{name}, line {line}: the control character {chr(error.character)!r} is not allowed"
        )
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
    mark = error.problem_mark
    if text[mark.index : mark.index + 1] == "\t":
        return Misplaced(f"{name}, line {mark.line + 1}: a tab; YAML is indented and separated with spaces")
    begun = error.context_mark
    context = f" ({error.context} from line {begun.line + 1})" if begun else ""
    return Misplaced(f"{name}, line {mark.line + 1}: not valid YAML or JSON: {error.problem}{context}")


def _at_node(name: str, node: Any, cause: str) -> Misplaced:
    return Misplaced(f"{name}, line {node.start_mark.line + 1}: {cause}")


def _folded(where: Where) -> Where:
    return tuple(part.strip().lower().replace("-", "_") if isinstance(part, str) else part for part in where)


class _Builder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.values = 0

    def build(self, node: yaml.Node, where: Where, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values, {MAX_DEPTH} deep"
            raise _at_node(
                self.document.name, node, f"too large once aliases are expanded; the limit is {limits}"
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._remember((*where, index), item)
            return [self.build(item, (*where, index), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        if node.style:  # JSON writes a character beyond U+FFFF as two escapes
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return None if node.value.lower() in _NULLS else Bare(node.value)

    def _mapping(self, node: yaml.MappingNode, where: Where, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _at_node(self.document.name, key_node, "a key must be a name")
            key = key_node.value
            if key in first_lines:
                cause = f"duplicate key {key!r}, first given on line {first_lines[key]}"
                raise _at_node(self.document.name, key_node, cause)
            first_lines[key] = key_node.start_mark.line + 1
            if key == "<<":
                merged = self._merge(value_node, where, depth)
            else:
                self._remember((*where, key), key_node)
                own[key] = self.build(value_node, (*where, key), depth)
        return merged | own

    def _merge(self, node: yaml.Node, where: Where, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise _at_node(self.document.name, source, "<< merges mappings only")
            merged = self.build(source, where, depth) | merged
        return merged

    def _remember(self, where: Where, node: yaml.Node) -> None:
        self.document.lines[where] = self.document.lines[_folded(where)] = node.start_mark.line + 1
