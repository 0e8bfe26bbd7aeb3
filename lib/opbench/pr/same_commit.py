"""Refuse to compare a commit with itself, and say how to get the base that was meant."""

from pathlib import Path

from opbench.errors import UsageError
from opbench.pr import git
from opbench.text import listed, printable


def check(repository: Path, base: git.Base, results: Path) -> list[str]:
    """Raise if the working tree is the base. Returns notes if the two hardly differ."""
    tracked, untracked = git.uncommitted(repository, results)
    head = git.git(repository, "rev-parse", "HEAD")
    if base.commit == head and not (tracked or untracked):
        raise UsageError(
            f"there is nothing to compare: the base ({base.name}) and the working tree are the same commit, "
            f"{head[:10]}. {_remedy(repository, base, head)} Files that git ignores do not count."
        )
    trees = git.git(repository, "rev-parse", f"{base.commit}^{{tree}}", "HEAD^{tree}").split()
    if tracked or trees[0] != trees[1]:
        return []
    if untracked:
        return [f"The two sides differ only in untracked files: {printable(listed(untracked, 3))}."]
    return ["The two commits hold the same files."]


def _remedy(repository: Path, base: git.Base, head: str) -> str:
    if fork := _fork_of_merged_branch(repository, base.tip, head):
        return (
            f"It is already merged into {base.name}. To compare it all the same, give `--base {fork[:12]}`."
        )
    if other := _branch_that_lacks(repository, head):
        return f"To compare the commits that {other} lacks, give `--base {other}`."
    if git.is_shallow(repository):
        advice = f"{git.DEEPEN} Then name the branch or commit before the change with --base."
    elif base.tip != head:
        advice = f"It has no commit that {base.name} lacks, so change or commit something first."
    else:
        advice = "Change a file, or switch to the branch that holds the change."
    has_parent = git.commit_of(repository, "HEAD~1")
    return f"{advice} To compare the last commit, give `--base HEAD~1`." if has_parent else advice


def _fork_of_merged_branch(repository: Path, tip: str, head: str) -> str:
    """The last commit of `tip`'s own line that `head` holds, if a merge brought `head` in. Otherwise ""."""
    later = git.ask(repository, "rev-list", "--first-parent", "--parents", f"{head}..{tip}").splitlines()
    parents = later[-1].split()[1:] if later else []
    return parents[0] if parents and parents[0] != head else ""


def _branch_that_lacks(repository: Path, head: str) -> str:
    """A usual base that would give a comparison, such as origin/main where main has unpushed commits."""
    for name in git.usual_bases(repository):
        tip = git.commit_of(repository, name)
        if tip and git.ask(repository, "merge-base", tip, head) not in ("", head):
            return name
    return ""
