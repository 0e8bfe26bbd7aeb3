"""Tables for a terminal."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

_STYLES = {"passed": "green", "yes": "green", "FAILED": "bold red"}
_LOG_WIDTH = 160


def print_table(frame: "pd.DataFrame") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in frame.columns:
        table.add_column(str(name), overflow="fold")
    for row in frame.itertuples(index=False):
        # Text, so that brackets in a user's names are not read as markup.
        table.add_row(*(Text(str(value), style=_STYLES.get(str(value), "")) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    console.print(table)
