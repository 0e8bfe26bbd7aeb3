"""A check's report as plain data, for `opbench check --json`."""

from operator import itemgetter
from typing import Any

from opbench.statuses import Level
from opbench.targets.cases import parse_shape
from opbench.validation import coverage
from opbench.validation.grouping import CauseGroup, Row, by_cause, grouped, records
from opbench.validation.plan import PROPERTIES
from opbench.validation.results import CheckReport

_OF_A_CAUSE = ("op", "backend", "level", "status", "cause", "kind", "symptom", "reason")
_TEXTS_OR_NONE = ("line", "where", "remedy", "artifact")
_COUNTS = ("ok", "failed", "warned", "refused", "skipped")
_HOLDS = {"yes": True, "no": False}


def document_of(report: CheckReport) -> dict[str, Any]:
    rows = records(report.frame)
    return {
        "ok": report.ok,
        "verdict": "passed" if report.ok else "failed" if len(report.failures) else "not_checked",
        "headline": report.headline(),
        "causes": [_cause(group) for group in by_cause(rows)],
        "unchecked_ops": list(coverage.unchecked_ops(rows)),
        "unchecked": _unchecked(coverage.unchecked_rows(rows)),
        "backends": [_backend(row) for row in records(report.by_backend())],
    }


def _cause(group: CauseGroup) -> dict[str, Any]:
    first = group.first
    refused = {"shapes": group.refused_shapes, "probes": group.refused_probes}
    return {
        **{name: first[name] for name in _OF_A_CAUSE},
        "fails": group.fails,
        **{name: first[name] or None for name in _TEXTS_OR_NONE},
        "shrunk_shape": parse_shape(first["shrunk_shape"]) if first["shrunk_shape"] else None,
        "reproduce": first["reproduce"].partition("\n")[0] or None,
        "refused": refused if group.level == Level.REFUSAL else None,
        "cases": [_case(finding) for finding in group.findings],
    }


def _case(row: Row) -> dict[str, Any]:
    case = {name: row[name] for name in ("probe", "dtype", "device", "variant")}
    return case | {"shape": parse_shape(row["shape"])}


def _unchecked(rows: list[Row]) -> list[dict[str, Any]]:
    """One entry for each backend and cause, with the first of its reasons."""
    return [
        {name: own[0][name] for name in ("op", "backend", "cause", "reason")}
        | {"cases": list(map(_case, own))}
        for own in grouped(rows, itemgetter("op", "backend", "cause")).values()
    ]


def _backend(row: Row) -> dict[str, Any]:
    return {
        **{name: row[name] for name in ("op", "backend", "mode")},
        "rows": {name: row[name] for name in _COUNTS},
        "worst_margin": row["worst margin"],
        "properties": {name: _HOLDS.get(row[name]) for name in PROPERTIES},
    }
