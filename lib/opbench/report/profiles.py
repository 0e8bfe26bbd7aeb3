"""A run's profiles as sentences and tables, for its report and the profile notebook."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from opbench.changes import profiles
from opbench.changes.profile_records import Kind, ProfileChange
from opbench.plots.units import format_bytes, format_share, format_us
from opbench.profiling.measures import Counts, does_not_fit, has_details, is_of_gpu
from opbench.profiling.rows import DETAILS, PROFILE_KEY, Row, details
from opbench.statuses import FAILURES, OF_THE_OP
from opbench.store import Run
from opbench.text import listed, printable
from opbench.validation.grouping import grouped, records

EXPLANATION = (
    "Figures of a GPU kernel are counts from the compiler and the emulator, and no times. "
    "The least is what the op needs: each input read once, and each output written once."
)
_CASE = ("dtype", "shape", "variant", "direction")


@functools.lru_cache(maxsize=1)  # a report asks many times
def of_run(run: Run) -> list[ProfileChange]:
    return profiles.of_run(run)


def failures(run: Run) -> list[ProfileChange]:
    """What in its profiles fails a run: a named architecture, a limit, or a call that failed."""
    failed = [row for row in records(run.profiles) if row["status"] in FAILURES and not has_details(row)]
    failed = [row for row in failed if row["cause"] not in OF_THE_OP]  # `findings.problems` has those
    broken = [
        ProfileChange(Kind.NOT_COMPARED, op, backend, "", _failed(rows), [])
        for (op, backend, _), rows in grouped(failed, lambda r: (r["op"], r["backend"], r["cause"])).items()
    ]
    return [*(change for change in of_run(run) if change.fails), *broken]


def _failed(rows: list[Row]) -> str:
    first = rows[0]
    reason = printable(first["reason"].partition("\n")[0].removesuffix(" The log ends:"), 200)
    return f"{first['status']} while being profiled at {case_in_words(first)}: {reason}"


def remarks(run: Run) -> list[ProfileChange]:
    """What its profiles show that fails nothing: findings, and calls that were not profiled."""
    failed = {each.subject for each in failures(run) if each.kind == Kind.NOT_COMPARED}
    return [
        change
        for change in of_run(run)
        if not change.fails and not (change.kind == Kind.NOT_COMPARED and change.subject in failed)
    ]


def case_in_words(row: Row) -> str:
    return ", ".join(row[name] for name in _CASE if row[name] != "default")


def frame_of(rows: Sequence[Row], name: str) -> pd.DataFrame:
    """One table of details, with its columns even when it is empty."""
    return pd.DataFrame(details(rows, name), columns=[*PROFILE_KEY, *DETAILS[name]])


def sentences(rows: Sequence[Row]) -> list[tuple[str, str, list[str]]]:
    """For each backend and summary: "op / backend", the cases that it holds for, and its sentences.

    Calls on the GPU come first, and those that were not profiled last.
    """
    found = []
    ordered = sorted(rows, key=lambda row: (not has_details(row), not is_of_gpu(row)))
    for (op, backend), own in grouped(ordered, lambda row: (row["op"], row["backend"])).items():
        for text, alike in grouped(own, _summary).items():
            cases = "; ".join(dict.fromkeys(map(case_in_words, alike)))
            found.append((f"{op} / {backend}", printable(cases, 200), text.splitlines()))
    return found


def _summary(row: Row) -> str:
    if not has_details(row):
        return f"Not profiled ({row['status']}): {row['reason'].partition(chr(10))[0]}"
    return row["summary"] or "Nothing stands out."


def notes(rows: Sequence[Row]) -> list[str]:
    """Each note once, with the backends that have it."""
    return [
        f"{listed(list(dict.fromkeys(row['backend'] for row in own)), 6)}: {note.rstrip('.')}."
        for note, own in grouped(rows, lambda row: row["note"]).items()
        if note
    ]


def calls(rows: Sequence[Row]) -> pd.DataFrame:
    """A line for each call on the GPU."""
    lines = [
        _key(row)
        | {"kernels": _shown(row["kernel_launches"]), "PyTorch's launches": _shown(row["torch_launches"])}
        | {"copies": _shown(row["copies"]), "host waits": _shown(row["host_waits"])}
        | {verb: _shown(row[f"bytes_{verb}"], format_bytes) for verb in ("read", "written")}
        | {"over the least": _shown(Counts(row).traffic, "{:.2f}\u00d7".format)}
        | {"sampled": "yes" if row["sampled"] else ""}
        for row in rows
        if has_details(row) and is_of_gpu(row)
    ]
    return _table(lines)


def launches(rows: Sequence[Row]) -> pd.DataFrame:
    """A line for each launch, with the emulator's counts, which no architecture changes."""
    each_once = {(*map(e.get, PROFILE_KEY), e["launch"]): e for e in _with_short_names(rows, "launches")}
    lines = [
        _key(each)
        | {"kernel": each["kernel"], "blocks": _shown(each["blocks"]), "threads": _shown(each["threads"])}
        | {verb: _shown(each[f"bytes_{verb}"], format_bytes) for verb in ("read", "written")}
        | _waste(each)
        | {"note": each["note"]}
        for each in each_once.values()
    ]
    return _table(lines)


def resources(rows: Sequence[Row]) -> pd.DataFrame:
    """A line for each launch and architecture, with the compiler's facts."""
    lines = [
        _key(each)
        | {"kernel": each["kernel"], "arch": each["arch"], "registers": _shown(each["registers"])}
        | {"spills": _shown(each["spill_bytes"], format_bytes)}
        | {"shared": _shown(each["shared_bytes"], format_bytes)}
        | {"occupancy": "does not fit" if does_not_fit(each) else _shown(each["occupancy"], format_share)}
        | {"limited by": each["limited_by"], "load bits": _shown(each["load_bits"])}
        | {"tensor cores": "used" if each["tensor_cores"] else "", "reason": each["problem"]}
        for each in _with_short_names(rows, "launches")
    ]
    return _table(lines)


def accesses(rows: Sequence[Row]) -> pd.DataFrame:
    """A line for each access of memory in the source, those of the most bytes first."""
    found = [each for each in _with_short_names(rows, "lines") if each["access"]]
    lines = [
        _key(each)
        | {"kernel": each["kernel"], "line": each["line"], "called from": each["called_from"]}
        | {"access": f"{each['access']} {each['argument'] or each['memory']}"}
        | {"bytes": _shown(each["bytes"], format_bytes), "bits": _shown(each["access_bits"])}
        | _waste(each)
        for each in sorted(found, key=lambda each: -(each["bytes"] or 0))
    ]
    return _table(lines)


def _waste(counts: Row) -> Row:
    return {
        "sector efficiency": _shown(counts["sector_efficiency"], format_share),
        "bank conflicts": _shown(counts["bank_conflicts"]),
        "idle lanes": _shown(counts["idle_lanes"], format_share),
    }


def _with_short_names(rows: Sequence[Row], name: str) -> list[Row]:
    """A table of details. A kernel keeps its template arguments only where a call has two instances of it."""
    found = []
    for row in rows:
        own = details([row], name)
        instances = Counter(kernel.partition("<")[0] for kernel in {each["kernel"] for each in own})
        for each in own:
            short = each["kernel"].partition("<")[0]
            found.append(each | {"kernel": short} if instances[short] == 1 else each)
    return found


def traces(rows: Sequence[Row]) -> pd.DataFrame:
    """What each call does. There is a time only where one was measured."""
    lines = [
        _key(each)
        | {"kind": each["kind"], "name": printable(each["name"], 80), "line": each["line"]}
        | {"calls": _shown(each["calls"]), "time": _shown(each["time_us"], format_us)}
        | {verb: _shown(each[f"bytes_{verb}"], format_bytes) for verb in ("read", "written")}
        for each in details(rows, "trace")
    ]
    return _table(lines)


def listings(rows: Sequence[Row]) -> list[dict[str, str]]:
    """Each kernel's files of PTX and SASS, once, with the calls that launch it."""
    with_files = (each for each in details(rows, "launches") if each["ptx_file"] or each["sass_file"])
    return [
        {"ptx": ptx, "sass": sass, "kernel": own[0]["kernel"], "arch": own[0]["arch"]}
        | {"backend": own[0]["backend"], "cases": listed(list(dict.fromkeys(map(case_in_words, own))), 1)}
        for (ptx, sass), own in grouped(with_files, lambda e: (e["ptx_file"], e["sass_file"])).items()
    ]


def _key(row: Row) -> Row:
    return {name: row[name] for name in ("op", "backend", *_CASE)}


def _shown(value: Any, show: Callable[[float], str] = "{:,.0f}".format) -> str:
    return "" if value is None else show(value)


def _table(lines: list[Row]) -> pd.DataFrame:
    """Without the columns that are empty, and the parts of the case that all lines share."""
    frame = pd.DataFrame(lines)
    shared = [name for name in ("op", *_CASE) if name in frame and frame[name].nunique() == 1]
    return frame.drop(columns=[name for name in frame if name in shared or (frame[name] == "").all()])
