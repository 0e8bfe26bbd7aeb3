"""What run.json must hold. Runs are read where pydantic is not installed, so this is checked by hand."""

from datetime import UTC, datetime
from typing import Any

_MAYBE_TEXT = (str, type(None))

# A type or tuple of types; [layout] for a list; a dict of keys, where `str` stands for every key.
_CONTENTS = {
    "state": str,
    "jobs": [{"name": str, "table": _MAYBE_TEXT, "planned": int}],
    "tables": {str: {"key": [str], "columns": {str: str}}},
}
_DESCRIPTION = {
    "name": str,
    "started": str,
    "notes": [str],
    "device": str,
    "params": dict,
    "hardware": {"cpu": str, "cores": int, "gpus": [str]},
    "versions": {str: str},
    "commit": _MAYBE_TEXT,
    "jobs": [{"op": _MAYBE_TEXT}],
    "tables": {"checks": dict, "timings": dict, "availability": dict},
}


def fault_in_contents(meta: dict[str, Any]) -> str:
    """What keeps the rows from being read, or nothing."""
    return _fault(meta, _CONTENTS, "")


def fault_in_description(meta: dict[str, Any]) -> str:
    """What keeps the run from being reported or compared, or nothing."""
    if fault := _fault(meta, _DESCRIPTION, ""):
        return fault
    try:
        datetime.fromisoformat(meta["started"]).astimezone(UTC)
    except (ValueError, OverflowError):
        return "started is not a time"
    return ""


def _fault(value: Any, layout: Any, place: str) -> str:
    kind = type(layout) if isinstance(layout, (dict, list)) else layout
    if not isinstance(value, kind):
        return f"it lacks {place}" if value is None else f"{place} cannot be {type(value).__name__}"
    if isinstance(layout, list):
        parts = [(index, item, layout[0]) for index, item in enumerate(value)]
    elif isinstance(layout, dict) and isinstance(value, dict):
        inner = dict.fromkeys(value, layout[str]) if str in layout else layout
        parts = [(name, value.get(name), inner[name]) for name in inner]
    else:
        return ""
    faults = (_fault(item, inner, f"{place}.{name}".lstrip(".")) for name, item, inner in parts)
    return next(filter(None, faults), "")
