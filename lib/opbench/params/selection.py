"""Apply one list of backends to several ops, which need not all have each of them."""

from collections.abc import Iterable

from opbench.errors import UsageError
from opbench.targets.target import Target


def known_backends(targets: Iterable[Target]) -> list[str]:
    return list(dict.fromkeys(name for target in targets for name in target.backends))


def backends_of(target: Target, wanted: list[str] | None) -> list[str] | None:
    if wanted is None:
        return None
    if found := [name for name in target.backends if name in wanted]:
        return found
    raise UsageError(
        f"{target.name} has none of the backends {', '.join(wanted)}; it has: {', '.join(target.backends)}"
    )
