"""C++ text as tokens, and the expansion of the macros that it defines.

This serves to find declarations. The compiler still preprocesses the text itself.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_COMMENT = r"//(?:\\\r?\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\\r\n|\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<blank>{_COMMENT}|\\\r?\n)
    |(?P<directive>^[ \t]*\#(?:\\\r?\n|{_COMMENT}|{_STRING}|[^\n])*)
    |(?:u8|[uUL])?(?:R"(?P<mark>[^\s()\\]*)\(.*?\)(?P=mark)"|{_STRING}|'(?:\\.|[^'\\\n])*')
    |\.?\d(?:[eEpP][+-]|'\w|[\w.])*|\w+|\.\.\.|::|->|\#\#|&&|\|\||\+\+|--|<<<|<<=?|[-+*/%&|^<>=!]=|\S""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)", re.DOTALL)


class Token(NamedTuple):
    """A word, literal or operator, or a whole directive."""

    text: str
    start: int  # its offset in the text; in a macro's expansion, that of the outermost invocation
    directive: bool = False
    inside: frozenset[str] = frozenset()  # the macros that it came from, which do not expand again


class _Macro(NamedTuple):
    parameters: list[str] | None  # None without parentheses
    variadic: bool
    body: list[str]


def tokenize(text: str) -> list[Token]:
    matches = _TOKEN.finditer(text)
    return [
        Token(match[0], match.start(), bool(match["directive"])) for match in matches if not match["blank"]
    ]


def split_directive(token: Token) -> tuple[str, str]:
    """A directive's keyword and the text after it. Both are empty for any other token."""
    match = _DIRECTIVE.match(token.text) if token.directive else None
    return (match[1], match[2]) if match else ("", "")


def expand(tokens: Iterable[Token]) -> list[Token]:
    """The tokens of the code, with `#define` and `#undef` applied and every directive removed."""
    return list(_expand(list(tokens), {}))


def _expand(tokens: list[Token], macros: dict[str, _Macro]) -> Iterator[Token]:
    pending = tokens[::-1]
    while pending:
        token = pending.pop()
        macro = None if token.text in token.inside else macros.get(token.text)
        if token.directive:
            _apply(token, macros)
        elif not macro or (macro.parameters is not None and not (pending and pending[-1].text == "(")):
            yield token
        else:
            arguments = {} if macro.parameters is None else _pop_arguments(pending, macro)
            inside = token.inside | {token.text}
            for part in reversed(_substitute(macro.body, arguments, macros)):
                pending.append(Token(part.text, token.start, False, inside | part.inside))


def _apply(directive: Token, macros: dict[str, _Macro]) -> None:
    keyword, rest = split_directive(directive)
    if keyword not in ("define", "undef") or not (name := re.match(r"\w+", rest)):
        return
    words = [token.text for token in tokenize(rest)[1:]]
    if keyword == "undef":
        macros.pop(name[0], None)
    elif rest.startswith("(", name.end()) and ")" in words:
        listed, body = words[1 : words.index(")")], words[words.index(")") + 1 :]
        parameters = [word for word in listed if word.isidentifier()]
        if listed[-2:] in (["..."], [",", "..."]):
            parameters.append("__VA_ARGS__")
        macros[name[0]] = _Macro(parameters, "..." in listed, body)
    else:
        macros[name[0]] = _Macro(None, False, words)


def _pop_arguments(pending: list[Token], macro: _Macro) -> dict[str, list[Token]]:
    names = macro.parameters or []
    values: list[list[Token]] = [[]]
    pending.pop()
    depth = 1
    while pending:
        token = pending.pop()
        depth += (token.text == "(") - (token.text == ")")
        if not depth:
            break
        if token.text == "," and depth == 1 and not (macro.variadic and len(values) == len(names)):
            values.append([])
        elif not token.directive:
            values[-1].append(token)
    return {name: values[index] if index < len(values) else [] for index, name in enumerate(names)}


def _substitute(body: list[str], arguments: dict[str, list[Token]], macros: dict[str, _Macro]) -> list[Token]:
    result: list[Token] = []
    for before, word, after in zip(["", *body], body, [*body[1:], ""], strict=False):
        if word in ("#", "##"):
            continue
        parts = arguments.get(word, [Token(word, 0)])
        if before == "#":
            spelling = " ".join(part.text for part in parts)
            parts = [Token('"' + re.sub(r'["\\]', r"\\\g<0>", spelling) + '"', 0)]
        elif word in arguments and "##" not in (before, after):
            parts = list(_expand(parts, macros))
        parts = parts or [Token("", 0)]
        if before == "##" and result and result[-1].text != ",":
            parts = [Token(result.pop().text + parts[0].text, 0), *parts[1:]]
        elif before == "##" and result and not parts[0].text:  # `, ##__VA_ARGS__` loses its comma
            result.pop()
        result += parts
    return [token for token in result if token.text]
