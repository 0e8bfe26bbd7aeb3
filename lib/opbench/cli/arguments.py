"""Options that `check` and `bench` share, and what their text means."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from opbench.harness.errors import UsageError, find_name
from opbench.suite import spelling

if TYPE_CHECKING:
    from opbench.harness.targets import Target

TARGET_HELP = "An op's name, module:attribute, file.py or file.py:op."

Targets = Annotated[list[str], Argument(metavar="TARGET...", help=TARGET_HELP)]
Backends = Annotated[list[str] | None, Option("--backend", "-b", help="Repeatable. Default: all.")]
Dtypes = Annotated[list[str] | None, Option("--dtype", "-d", help="Repeatable. Default: the op's own.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Variants = Annotated[list[str] | None, Option("--variant", metavar="NAME=VALUE", help="Repeatable.")]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape", "-s", metavar="SHAPE", help="rows=3,cols=17, or a grid: rows=1,4k,cols=64. Repeatable."
    ),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Seeds every input.")]
Timeout = Annotated[str, Option(metavar="SECONDS", help="For one backend on one case.")]
Csv = Annotated[str | None, Option(metavar="FILE", help="Also write every row to this file.")]


def grid(text: str) -> dict[str, list[int]]:
    """{"rows": [1, 4096], "cols": [64]}, from "rows=1,4k,cols=64"."""
    axes: dict[str, list[int]] = {}
    name = ""
    for word in re.findall(r"[^,\s]+", "" if text == "default" else text):
        if "=" in word:
            name, _, word = word.partition("=")
            if name in axes:
                raise UsageError(f"--shape {text}: {name} is given twice")
        if not name:
            raise UsageError(f"--shape {text}: expected sizes by name, as in rows=3,cols=17")
        try:
            axes.setdefault(name, []).append(spelling.size(word))
        except UsageError as error:
            raise UsageError(f"--shape {text}: {name}: {error}") from None
    return axes


def variants(texts: list[str], target: "Target") -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for text in texts:
        spelled, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--variant {text}: expected NAME=VALUE")
        name = find_name(f"variant of {target.name}", spelled, target.variants)
        chosen.setdefault(name, []).append(spelling.variant_label(value, target.variants[name]))
    return chosen


def selections(
    given: list[str],
    backends: list[str] | None,
    dtypes: list[str] | None,
    shapes: list[str] | None,
    chosen_variants: list[str] | None,
) -> list[tuple["Target", dict[str, Any]]]:
    """Each target, with the options that pick its cases."""
    from opbench.harness.targets import resolve_targets
    from opbench.suite.selection import backends_of, known_backends

    grids = [grid(text) for text in shapes] if shapes else None
    targets = resolve_targets(given)
    wanted = [find_name("backend", name, known_backends(targets)) for name in spelling.names(backends or [])]
    return [
        (
            target,
            {
                "backends": backends_of(target, wanted or None),
                "dtypes": spelling.names(dtypes or []) or None,
                "shapes": grids,
                "variants": variants(chosen_variants or [], target) or None,
            },
        )
        for target in targets
    ]
