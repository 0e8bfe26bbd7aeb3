"""Users' text, counts and tables, as lines and as Markdown."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def table(frame: "pd.DataFrame") -> str:
    header, *body = ([text(cell) for cell in row] for row in (frame.columns, *frame.itertuples(index=False)))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(line: str) -> str:
    """A terminal obeys the control characters in a user's text."""
    return line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line)


def text(value: object) -> str:
    """One line that Markdown shows as it is: no markup, HTML, mathematics or mention."""
    line = printable(str(value))
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@&#8203;")
