"""The entries of `ops` that did not load. Other keys may still name their ops and backends."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from opbench.statuses import Status
from opbench.targets.op_failures import OpFailure
from opbench.targets.sources import Source, is_file, without_op

_LIKE_A_TYPO = 0.75  # difflib's ratio


def earlier_failure(source: str, unloaded: Mapping[str, OpFailure]) -> OpFailure | None:
    """The failure that loading `source` would repeat. A module may raise for one attribute alone."""
    for other, failure in unloaded.items():
        is_shared = is_file(Source.parse(source).place) or failure.status != Status.ERROR
        if source == other or (is_shared and without_op(source) == without_op(other)):
            return failure
    return None


def op_names(sources: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """What rows call each source: the op that it names, else its file or module, as briefly as is unique."""
    names: dict[str, str] = {}
    for text in sources:
        source = Source.parse(text)
        path = Path(source.place)
        choices = [source.op.lstrip(":"), path.stem if is_file(source.place) else source.place, path.name]
        names[text] = next((n for n in choices if n and n not in (*taken, *names.values())), text)
    return names


def may_define(sources: Collection[str], name: object, known: Iterable[str]) -> bool:
    """Whether `name`, which is none of the `known` ones, may be of an op or a backend in `sources`.

    Only a name that is close to a known one, and stands in none of their files, can be told for a typo.
    """
    spelled, others = str(name).strip().lower(), [each.lower() for each in known]
    if not sources or spelled in others:
        return False
    if not difflib.get_close_matches(spelled, others, cutoff=_LIKE_A_TYPO):
        return True
    word = re.compile(rf"(?<!\w){re.escape(spelled.partition('[')[0])}(?!\w)", re.IGNORECASE)
    return any((text := _text(source)) is None or word.search(text) for source in sources)


def _text(source: str) -> str | None:
    """The source itself and all in its files, or None if they are not at hand."""
    parsed = Source.parse(source)
    module = [] if is_file(parsed.place) else [Path(*parsed.place.split(".")).with_suffix(".py")]
    try:
        return "\n".join([source, *(path.read_text(errors="replace") for path in (*module, *parsed.files))])
    except OSError:
        return None
