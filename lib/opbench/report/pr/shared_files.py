"""The words for files that both sides of a comparison share. Standard library only."""

from opbench.report.pr.outcome import Shared, SharedKind
from opbench.text import listed, printable

CONSEQUENCE = (
    "A slowdown in a shared file cannot show, and the base excuses no failure of an op that uses one. "
    "If the change cannot affect a file or folder, give `--unchanged PATH`."
)
_WHY: dict[str, str] = {
    SharedKind.IGNORED: "ignored by git, so the base got the working tree's copy. "
    "Commit it, or give --build the command that generates it",
    SharedKind.WORKING_TREE: "the base took it from the working tree. "
    "Reach it by a path relative to the code that uses it",
    SharedKind.OUTSIDE: "outside the repository. Commit it, or make it a submodule",
    SharedKind.INSTALLED: "this repository's package, which both sides import from site-packages. "
    "Install it with pip install -e, and build its extensions in place",
    SharedKind.VERSION: "it only names a version",
    SharedKind.VOUCHED: "given as --unchanged",
}


def describe(shared: Shared, most: int) -> str:
    """One line that names at most `most` files and ops, and says why they are shared and what to do."""
    files, ops = (listed([printable(each, 160) for each in own], most) for own in (shared.files, shared.ops))
    return f"{files} (used by {ops}): {_WHY.get(shared.kind, 'shared')}."
