"""Check a user's own notebook and its parameters before a run starts. Papermill would only warn."""

import ast
from pathlib import Path
from typing import Any

from opbench.errors import UsageError, describe_error, find_name
from opbench.params.loader import KeyPath, RawParams


def require_usable(raw: RawParams, where: KeyPath, entry: dict[str, Any]) -> None:
    """Raise unless the notebook declares every parameter of `entry`, and respell them as it does."""
    with raw.at(*where):
        declared = declared_parameters(Path(entry["path"]))
    parameters = {}
    for spelled, value in entry["parameters"].items():
        with raw.at(*where, "parameters", spelled):
            if not declared:
                raise UsageError(f"{entry['path']} has no cell tagged `parameters` that sets {spelled!r}")
            parameters[find_name("parameter", spelled, declared)] = value
    entry["parameters"] = parameters


def declared_parameters(path: Path) -> list[str]:
    import nbformat

    if not path.is_file():
        raise UsageError(f"no such file: {path}")
    try:
        cells = nbformat.reads(path.read_text(encoding="utf-8"), as_version=4).cells
        tagged = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    except Exception as error:
        raise UsageError(f"{path} is not a notebook: {describe_error(error):.200}") from None
    return assigned_names(tagged[0]) if tagged else []


def assigned_names(source: str) -> list[str]:
    code = "\n".join(line for line in source.splitlines() if not line.startswith(("%", "!")))
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError as error:
        raise UsageError(f"its parameters cell is not Python: {error.msg}") from None
    assigned = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys(assigned))
