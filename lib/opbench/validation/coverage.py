"""What the rows of a check did not reach, as rows and as sentences for the headline."""

import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from opbench.dispatch import REFERENCE
from opbench.statuses import OF_THE_OP, Cause, Level
from opbench.targets.cases import label, parse_shape
from opbench.text import listed, plural, printable
from opbench.validation.grouping import DEATH_IN_WORDS, Row, entries, findings_in, grouped, is_skip, level_of

_BUDGET = re.compile(r"over the (\w+ )?budget")
_TOO_COSTLY = (Cause.OVER_BUDGET, Cause.OUT_OF_MEMORY)
_NOT_HERE = (Cause.UNAVAILABLE, Cause.OTHER_DEVICE)  # the table of backends says so
_AGAINST_ITSELF = {"cause": Cause.AGAINST_ITSELF.value, "reason": "the reference was compared with itself"}
_NO_LAUNCH = {"cause": Cause.NO_LAUNCH.value, "reason": "no GPU kernel was launched"}
_OP, _BACKEND, _DTYPE = itemgetter("op"), itemgetter("op", "backend"), itemgetter("op", "backend", "dtype")
_SHAPE = itemgetter("op", "shape")


def unchecked_ops(checks: list[Row]) -> dict[str, str]:
    """The ops of which nothing was checked, each with a clause that says so and why."""
    return {op: why for op, rows in grouped(checks, _OP).items() if (why := _why_unchecked(op, rows))}


def _why_unchecked(op: str, rows: list[Row]) -> str:
    """The reference and empty shapes count only where they were asked for alone."""
    own = [row for row in rows if row["backend"] != REFERENCE]
    if not own and all(map(_is_against_itself, rows)):
        return f"nothing was checked of {op}, which has no backend but its reference"
    for of_backend in grouped(rows, _BACKEND).values():
        on_gpu = [row for row in of_backend if row["device"] != "cpu"]
        if 0 < len(on_gpu) < len(of_backend) and not any(map(_ran, on_gpu)):
            return f"nothing ran on the GPU for {op}"
    own = own or rows
    telling = [row for row in own if row["probe"] != "shape.empty"] or own
    if any(map(_ran, telling)):
        return ""
    if any(_ran(row) or level_of(row) for row in own):
        return f"nothing passed for {op} on an input that has elements"
    if own[0]["cause"] == Cause.OUTSIDE_DOMAIN:
        return f"nothing ran for {op}, whose shape {own[0]['shape']} is outside the domain"
    return f"nothing ran for {op}"


def unchecked_shapes(checks: list[Row]) -> list[Row]:
    """A row for each shape that the user gave and no backend ran. The reference counts only by itself."""
    found = []
    for rows in grouped(checks, _OP).values():
        own = [row for row in rows if row["backend"] != REFERENCE] or rows
        for of_shape in grouped(filter(_is_given, own), _SHAPE).values():
            if not any(map(_ran, of_shape)):
                found.append(min(of_shape, key=lambda row: row["cause"] in _NOT_HERE))
    return found


def why_not_passed(checks: list[Row]) -> tuple[str, str]:
    """For a check that has neither failed nor passed: a clause on what never ran, and sentences on why."""
    if (ops := unchecked_ops(checks)) or not checks:
        return listed(list(ops.values()), 4) or "nothing ran for any op", gaps(checks)
    rows = unchecked_shapes(checks)
    clauses = [f"{op} never ran at {_given(own)}" for op, own in grouped(rows, _OP).items()]
    reason = printable(rows[0]["reason"], 300).rstrip(".")
    why = f"{'It' if len(rows) == 1 else 'The first'} was skipped ({reason})."
    named = set(map(_SHAPE, rows))
    return listed(clauses, 4), f"{why} {gaps([row for row in checks if _SHAPE(row) not in named])}".strip()


def unchecked_rows(checks: list[Row]) -> list[Row]:
    """What never ran: skips, refusals and left-out parts of probes, each with its `cause` and `reason`."""
    found = []
    for row in checks:
        found += [finding for finding in findings_in(row) if finding["level"] == Level.REFUSAL]
        if is_skip(row) or row["cause"] == Cause.REFERENCE_CRASH:
            found.append(row)
        else:
            found += [row | part for part in entries(row, "left_out")]
    for rows in grouped(checks, _OP).values():
        found += [rows[0] | _AGAINST_ITSELF] if all(map(_is_against_itself, rows)) else []
    found += [row | _NO_LAUNCH for row in _never_launched(checks)]
    return [row for row in found if row["cause"] != Cause.NOT_APPLICABLE]


def _never_launched(checks: list[Row]) -> Iterator[Row]:
    """A row of each backend that holds a kernel and passed without launching one."""
    counted = [row for row in checks if row.get("launches") is not None and row["backend"] != REFERENCE]
    for rows in grouped(counted, _BACKEND).values():
        if {row["status"] for row in rows if _ran(row)} == {"ok"} and not any(
            row["launches"] for row in rows
        ):
            yield rows[0]


def gaps(checks: list[Row]) -> str:
    """The headline's sentences on what was not checked. Empty if nothing that matters was left out."""
    unchecked, sentences = unchecked_rows(checks), []
    if checks and all(row["backend"] == REFERENCE and not _is_against_itself(row) for row in checks):
        sentences.append("Only the reference was asked for, so no kernel was checked.")
    if same := [row for row in checks if row["backend"] != REFERENCE and _is_against_itself(row)]:
        sentences.append(f"{_names(same, True)} is the reference function itself, so no kernel was checked.")
    if idle := [row for row in unchecked if row["cause"] == Cause.NO_LAUNCH]:
        sentences.append(f"No GPU kernel was launched by {_names(idle, True)}, so none was checked.")
    if clauses := list(_clauses(_sorted_out(unchecked, checks), checks)):
        sentences.append(f"Not checked: {'; '.join(clauses)}.")
    return " ".join(sentences)


def _sorted_out(unchecked: list[Row], checks: list[Row]) -> dict[str, list[Row]]:
    """The rows of `unchecked`, by what the headline says is missing. Those under "" it does not name."""
    ran = [
        row for row in checks if _ran(row) and row["backend"] != REFERENCE and row["cause"] not in OF_THE_OP
    ]
    ops, backends, dtypes = (set(map(key, ran)) for key in (_OP, _BACKEND, _DTYPE))

    def gap(row: Row) -> str:
        if row["cause"] == Cause.REFERENCE_CRASH:
            return "crashes" if row["op"] in ops else ""
        if row["backend"] == REFERENCE or row["op"] not in ops:
            return ""
        if _BACKEND(row) not in backends:
            return "" if row["cause"] in _NOT_HERE else "backends"
        if not is_skip(row):
            return "parts" if row["cause"] == Cause.OVER_BUDGET else ""
        if _DTYPE(row) not in dtypes:
            return "dtypes"
        if row["probe"] in ("base", "shape.given"):
            return "given"
        return "shapes" if row["cause"] in _TOO_COSTLY and row["probe"].startswith("shape.") else ""

    return grouped(unchecked, gap)


def _clauses(missing: dict[str, list[Row]], checks: list[Row]) -> Iterator[str]:
    """A clause for each kind of gap and each cause of it."""
    usual = {row["op"]: parse_shape(row["shape"]) for row in checks if row["probe"] == "base"}
    has_ops = len(set(map(_OP, checks))) > 1
    has_backends = len({_BACKEND(row) for row in checks if row["backend"] != REFERENCE}) > 1
    for why, crashed in grouped(missing.get("crashes", []), _why).items():
        yield f"{_shapes(crashed, usual)}, where {why}"
    wordings: dict[str, Callable[[list[Row]], str]] = {
        "backends": lambda rows: "all",
        "dtypes": lambda rows: listed(_distinct(row["dtype"] for row in rows), 3),
        "given": _given,
        "parts": _parts,
        "shapes": lambda rows: _shapes(rows, usual),
    }
    for gap, word in wordings.items():
        for why, rows in grouped(missing.get(gap, []), _why).items():
            whose = f" of {_names(rows, has_ops)}" if has_backends else ""
            yield f"{word(rows)}{whose} ({why})"


def _why(row: Row) -> str:
    """The cause in words. Only the reason has a budget's name, or says which part of the op died."""
    if row["cause"] in (*_TOO_COSTLY, Cause.REFERENCE_CRASH) and (
        said := DEATH_IN_WORDS.search(row["reason"])
    ):
        return said[0]
    budget = row["cause"] == Cause.OVER_BUDGET and _BUDGET.search(row["reason"])
    words = {Cause.OUTSIDE_DOMAIN: "outside the domain", Cause.OUT_OF_MEMORY: "too large for memory"}
    words[Cause.REFERENCE_CRASH] = "the reference crashed"
    return budget[0] if budget else words.get(row["cause"], row["cause"].replace("_", " "))


def _given(rows: list[Row]) -> str:
    shapes = _distinct(row["shape"] for row in rows)
    if all(row["probe"] == "base" and not _is_given(row) for row in rows):
        return "the factory's own input"
    return f"the given {'shape' if len(shapes) == 1 else 'shapes'} {listed(shapes, 2)}"


def _parts(rows: list[Row]) -> str:
    what = rows[0]["reason"].partition(": ")[2]
    what = what.removesuffix(" were left out") if what.endswith(" were left out") else "a part of the probe"
    return f"{what} in {plural(len(rows), 'row')}"


def _shapes(rows: list[Row], usual: dict[str, dict[str, int]]) -> str:
    """How many shapes these rows have, and the smallest size among them that is above its `usual` one."""
    shapes = {(row["op"], row["shape"]): parse_shape(row["shape"]) for row in rows}
    if len(shapes) == 1:
        return f"the shape {rows[0]['shape']}"
    grown = [
        {name: size for name, size in shape.items() if size > usual.get(op, {}).get(name, 0)}
        for (op, _), shape in shapes.items()
    ]
    if not all(grown):  # it is not their size that set them apart
        return plural(len(shapes), "shape")
    smallest = min(grown, key=lambda sizes: (len(sizes), max(sizes.values())))
    return f"{plural(len(shapes), 'shape')} from {label(smallest)} up"


def _names(rows: list[Row], with_op: bool) -> str:
    return listed(_distinct("/".join(_BACKEND(row)) if with_op else row["backend"] for row in rows), 2)


def _ran(row: Row) -> bool:
    return row["status"] != "skipped"


def _is_given(row: Row) -> bool:
    return bool(row.get("shape_given"))


def _is_against_itself(row: Row) -> bool:
    return bool(row.get("against_itself"))


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
