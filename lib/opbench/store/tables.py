"""Rows as frames, Parquet and CSV."""

import csv
import io
import json
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbench.store.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

_PANDAS_TYPES = {"float": "float64", "int": "Int64", "bool": "boolean", "list": "object"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def type_names(columns: Mapping[str, Any]) -> dict[str, str]:
    """Python types as run.json names them: str, float, int, bool or list."""
    names = {name: (typing.get_origin(kind) or kind).__name__ for name, kind in columns.items()}
    return {name: kind if kind in (*_PANDAS_TYPES, "str") else "list" for name, kind in names.items()}


def as_frame(rows: Iterable[Mapping[str, Any]], columns: Mapping[str, str]) -> "pd.DataFrame":
    """A frame with these columns and types, whatever the rows hold, even with none."""
    import pandas as pd

    listed = list(rows)
    data = {}
    for name, kind in columns.items():
        values = [row.get(name) for row in listed]
        if kind == "str":
            data[name] = pd.Series([_text(value) for value in values], dtype=str)
        else:
            data[name] = pd.Series(values, dtype=_PANDAS_TYPES[kind])
    return pd.DataFrame(data)


def _text(value: Any) -> str:
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def as_csv(rows: Iterable[Mapping[str, Any]], columns: Iterable[str]) -> str:
    """CSV text, without pandas. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    names = list(columns)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(names)
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        text = value.replace("\0", "")
        return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return json.dumps(value)
    return "" if value != value else value


def write_parquet(path: Path, frame: "pd.DataFrame") -> None:
    write_atomically(path, frame.to_parquet(index=False, compression="zstd", write_page_checksum=True))
