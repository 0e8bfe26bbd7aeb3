"""Ask git for the base revision and its files. Nothing here writes to the repository."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opbench.errors import UsageError

_SUBMODULE = "160000"
_SET_BY_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
_READ_ONLY = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.fsmonitor=false")


class GitError(UsageError):
    pass


@dataclass(frozen=True)
class Base:
    name: str
    commit: str
    note: str = ""


def git(folder: Path, *arguments: str, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _SET_BY_HOOKS}
    settings = [word for setting in _READ_ONLY for word in ("-c", setting)]
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *settings, *arguments],
            cwd=folder,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise GitError(f"cannot run git in {folder}: {error.strerror}") from None
    if done.returncode:
        raise GitError(f"git: {os.fsdecode(done.stderr).strip().removeprefix('fatal: ')}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def ask(folder: Path, *arguments: str) -> str:
    """Like `git`, but a failure gives an empty string."""
    try:
        return git(folder, *arguments)
    except GitError:
        return ""


def repository_of(params: Path) -> Path:
    """The current folder's repository, unless the params file lies outside it and in another."""
    here, there = (ask(folder, "rev-parse", "--show-toplevel") for folder in (Path.cwd(), params.parent))
    if there and not (here and params.is_relative_to(Path(here).resolve())):
        return Path(there).resolve()
    try:
        return Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise UsageError(f"`opbench pr` compares two revisions, so it needs a repository; {error}") from None


def find_base(repository: Path, given: str | None) -> Base:
    """The merge base of HEAD and `given`, which defaults to the pull request's or the default branch."""
    if not ask(repository, "rev-parse", "--verify", "--quiet", "HEAD"):
        raise UsageError(f"{repository} has no commit yet, so there is nothing to compare with")
    if given is not None:
        names = [given, f"origin/{given}"]
    elif target := os.environ.get("GITHUB_BASE_REF"):
        names = [f"origin/{target}", target]
    else:
        default = ask(repository, "symbolic-ref", "--short", "refs/remotes/origin/HEAD")
        names = [name for name in (default, "main", "origin/main", "master", "origin/master") if name]
    is_shallow = ask(repository, "rev-parse", "--is-shallow-repository") == "true"
    deepen = "This clone is shallow: run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."
    for name in names:
        # In two steps, since ":/text" would swallow the suffix.
        found = ask(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
        if tip := found and ask(repository, "rev-parse", "--verify", "--quiet", f"{found}^{{commit}}"):
            if fork := ask(repository, "merge-base", tip, "HEAD"):
                return Base(name, fork)
            note = f"No common ancestor with {name} was found, so its tip is the base."
            return Base(name, tip, f"{note} {deepen}" if is_shallow else note)
    advice = deepen if is_shallow else "Fetch it, or name another with --base."
    raise UsageError(f"{repository} has no revision {' or '.join(map(repr, names))}. {advice}")


def describe_head(repository: Path, results: Path) -> dict[str, object]:
    """The commit, branch and dirtiness for run.json. Untracked files count, since ops may import them."""
    is_inside = repository in results.parents
    apart = [f":(exclude,literal){results.relative_to(repository)}"] if is_inside else []
    return {
        "commit": git(repository, "rev-parse", "HEAD"),
        "branch": ask(repository, "branch", "--show-current") or None,
        "dirty": bool(ask(repository, "status", "--porcelain", "--", ".", *apart)),
    }


def export(repository: Path, commit: str, destination: Path) -> Iterator[str]:
    """Write a commit's files, submodules included. Yields a note for each submodule that is missing.

    It uses a temporary index: `git worktree` leaves entries behind, and `git archive` drops files.
    """
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="opbench-") as scratch:
        variables = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(destination)}
        variables["GIT_DIR"] = git(repository, "rev-parse", "--absolute-git-dir")
        git(destination, "-c", "core.sparseCheckout=false", "read-tree", commit, **variables)
        git(destination, "checkout-index", "--all", **variables)
    for entry in git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        about, _, path = entry.partition("\t")
        if about.startswith(_SUBMODULE):
            inner, pinned = repository / path, about.split()[2]
            if (inner / ".git").exists() and ask(inner, "cat-file", "-t", pinned) == "commit":
                yield from export(inner, pinned, destination / path)
            else:
                yield f"The base lacks the submodule {path}, whose commit {pinned[:10]} has not been fetched."


def copy_generated_files(repository: Path, destination: Path) -> list[str]:
    """Copy ignored Python files, such as _version.py. Returns the built libraries, which are not copied.

    With the working tree's libraries, the base would run the very kernels that it is to be compared with.
    """
    listing = git(repository, *_IGNORED, "--directory")
    ignored = [name for name in listing.split("\0") if (destination / name).parent.is_dir()]
    for name in ignored:
        if name.endswith(".py") and (repository / name).is_file() and not os.path.lexists(destination / name):
            shutil.copyfile(repository / name, destination / name)
    built = git(repository, *_IGNORED, "--", "*.so", ":(exclude)*/site-packages/*").split("\0")
    return [name for name in built if name and not (destination / name).exists()]
