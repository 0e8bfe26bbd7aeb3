"""Options that `check`, `bench` and `profile` share, and what their text means."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from opbench.cli import documents
from opbench.errors import UsageError, find_name
from opbench.params import parsers
from opbench.targets.sizes import as_grid

if TYPE_CHECKING:
    from opbench.targets.target import Target

_TARGET = (
    "an op's name, a module, module:attribute, file.py, file.py:op, or a KernelBench problem.py solution.py"
)


def add_shared(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help=_TARGET)
    add(
        "--inputs", metavar="OP|FILE", help="for proxies: a built-in op's input factory, or a file's `inputs`"
    )
    add("-b", "--backend", action="append", default=[], help="only this backend; repeatable; default: all")
    add("-d", "--dtype", action="append", default=[], help="such as bf16; repeatable; default: the op's own")
    add("-s", "--shape", action="append", help="rows=3,cols=17, or a grid: rows=1,4k,cols=64; repeatable")
    add("--variant", action="append", default=[], metavar="NAME=VALUE", help="only this variant; repeatable")
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or virtual")
    add("--seed", type=int, default=0, metavar="N", help="the inputs' random seed; default: 0")
    add("--timeout", default="120", metavar="SECONDS", help="for a case or an import; default: 120")
    add("--no-isolate", dest="isolate", action="store_false", help="run in this process, for a debugger")
    documents.add_option(parser)
    add("--csv", metavar="FILE", help="also write every row to this file")


def add_direction(parser: ArgumentParser) -> None:
    told = "forward (the default) or forward+backward; repeatable"
    parser.add_argument("--direction", action="append", default=[], help=told)


def add_plot(parser: ArgumentParser, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE", help=f"save a plot of {what}, as .png, .svg or .pdf")


def add_strict(parser: ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="warnings and refusals fail too")


def grid(text: str) -> dict[str, list[int]]:
    """{"rows": [1, 4096], "cols": [64]}, from "rows=1,4k,cols=64"."""
    try:
        return as_grid(text, lenient=True)  # scripts have lists such as rows=1,100
    except UsageError as error:
        raise UsageError(f"--shape {text}: {error}") from None


def variants(texts: list[str], target: "Target") -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for text in texts:
        spelled, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--variant {text}: expected NAME=VALUE")
        name = find_name(f"variant of {target.name}", spelled, target.variants)
        chosen.setdefault(name, []).append(parsers.variant_label(value, target.variants[name]))
    return chosen


def seconds(option: str, text: str) -> float:
    try:
        return parsers.seconds(text)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None


def selections(given: Namespace) -> list[tuple["Target", dict[str, Any]]]:
    """Each target, with the shared options as they apply to it."""
    from opbench.params.selection import backends_of, known_backends
    from opbench.targets.resolving import resolve_targets

    timeout = seconds("--timeout", given.timeout)
    shared = {
        "dtypes": parsers.names(given.dtype) or None,
        "shapes": given.shape and [grid(text) for text in given.shape],
        "device": given.device,
        "seed": given.seed,
        "timeout": timeout,
        "isolate": given.isolate,
    }
    targets = resolve_targets(given.targets, inputs=given.inputs, timeout=timeout)
    wanted = [find_name("backend", name, known_backends(targets)) for name in parsers.names(given.backend)]
    selected = []
    for target in targets:
        own = {"backends": backends_of(target, wanted or None), "variants": variants(given.variant, target)}
        selected.append((target, shared | own))
    return selected
