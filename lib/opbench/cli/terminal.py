"""Print a table as wide as the terminal."""

import os
import shutil
import sys
from typing import TYPE_CHECKING

from opbench.table import Table

if TYPE_CHECKING:
    import pandas as pd

_LOG_WIDTH = 160


def print_table(frame: "pd.DataFrame") -> None:
    is_terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if is_terminal else _LOG_WIDTH
    print(Table.of(frame).text(width, colour=is_terminal and not os.environ.get("NO_COLOR")))
