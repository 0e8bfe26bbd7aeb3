"""Counts and users' text, made safe for a terminal or for Markdown. Standard library only."""

import re


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(line: str, limit: int | None = None) -> str:
    """One line of at most `limit` characters, without the control characters that a terminal obeys."""
    if limit and len(line) > limit:
        line = f"{line[: limit - 1]}…"
    return line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line)


def first_few(lines: list[str], most: int = 10, where: str = "") -> list[str]:
    """At most `most` lines, and then one that counts the rest. `where` ends that line."""
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more{where}"]


def listed(words: list[str], most: int) -> str:
    """At most `most` words, and a count of the rest: "a, b and 3 more"."""
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def markdown(value: object) -> str:
    """One line that Markdown shows as it is: no markup, HTML, mathematics or mention."""
    line = printable(str(value))
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")


def fenced(command: str, indent: str = "") -> str:
    """A shell command as a block of Markdown, which no text in it can close."""
    line = printable(command, 1000)
    fence = "`" * max([2, *map(len, re.findall("`+", line))]) + "`"
    return "\n".join(indent + part for part in (f"{fence}sh", line, fence))
