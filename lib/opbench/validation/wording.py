"""A group of findings in words, for the terminal and for pages."""

import textwrap
from collections.abc import Sequence

from opbench.statuses import OF_THE_OP, Level
from opbench.text import listed, plural, printable
from opbench.validation.grouping import CauseGroup, blame

DETAILED_FAILURES = 6


def texts(groups: Sequence[CauseGroup]) -> list[str]:
    """A text for each group. The first few failures, and each backend's first, have every detail."""
    seen, found = set(), []
    for number, group in enumerate(groups):
        subject = group.first["op"], group.first["backend"]
        if group.level == Level.REFUSAL:
            title, lines = f"refusal: {_subject(group)} {refusal(group)}", _command(group)
        elif group.level == Level.WARNING:
            title, lines = f"warning: {_title(group)}", [gist(group), *_remedy(group), *_command(group)]
        elif number < DETAILED_FAILURES or subject not in seen:
            title, lines = _title(group), _details(group)
        else:
            title, lines = f"{_title(group)}: {gist(group)}", _command(group)
        seen.add(subject)
        found.append("\n".join([title, *(textwrap.indent(line, "    ") for line in lines)]))
    return found


def refusal(group: CauseGroup) -> str:
    """What was refused and how, as "refuses cols=0: ..."."""
    return f"refuses {group.refused()}: {gist(group, 160)}"


def gist(group: CauseGroup, limit: int = 300) -> str:
    """The reason on one line, with the line of code if it does not name that."""
    first, *rest = group.first["reason"].split("\n")
    first = first.removesuffix(" The log ends:")
    if first.endswith(":") and rest:  # a compiler's message follows, or the line of a bare `assert`
        first += " " + next((line for line in rest if "error" in line or "assert" in line), rest[0]).strip()
    text, line = printable(first, limit), group.first.get("line")
    is_named = not isinstance(line, str) or line in text or line.replace(":", ", line ") in text
    return text if is_named else f"{text} (at {line})"


def spread(group: CauseGroup) -> str:
    """Where else the cause shows. Empty if nowhere."""
    if len(group.findings) == 1:
        return ""
    probes = group.distinct("probe")
    if len(probes) > 4:
        probes = list(dict.fromkeys(probe.partition(".")[0] for probe in probes))
    more = plural(len(group.findings) - 1, "more row")
    return f"{more}, on {listed(probes, 8)}, in {', '.join(group.distinct('dtype'))}"


def _subject(group: CauseGroup) -> str:
    return f"{group.first['op']}/{group.first['backend']}"


def _title(group: CauseGroup) -> str:
    row = group.first
    case = " ".join(part for part in (row["dtype"], row["shape"], row["variant"]) if part != "default")
    if row["cause"] in OF_THE_OP:
        return f"{blame(row).format(row['op'])} on {row['probe']}, {case}"
    if group.level == Level.WARNING:
        count = f" ({plural(len(group.findings), 'row')})" if len(group.findings) > 1 else ""
        return f"{_subject(group)} on {row['probe']}, {case}{count}"
    return f"{_subject(group)} {row['status']} on {row['probe']}, {case}"


def _details(group: CauseGroup) -> list[str]:
    row = group.first
    details = {
        "where": row["where"],
        "same cause": spread(group),
        "shrunk to": row["shrunk_shape"],
        "tensors": row["artifact"],
    }
    labelled = [f"{name}: {text}" for name, text in details.items() if isinstance(text, str) and text]
    return [row["reason"], *labelled, *_remedy(group), *_command(group)]


def _remedy(group: CauseGroup) -> list[str]:
    remedy = group.first.get("remedy")
    return [f"remedy: {remedy}"] if isinstance(remedy, str) and remedy else []


def _command(group: CauseGroup) -> list[str]:
    return [f"reproduce: {group.first['reproduce']}"] if group.fails and group.first["reproduce"] else []
