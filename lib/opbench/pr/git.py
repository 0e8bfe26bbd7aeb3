"""Ask git for the base revision and its files. Nothing here writes to the repository."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opbench.errors import UsageError

_SUBMODULE = "160000"
_SET_BY_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
_READ_ONLY = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.fsmonitor=false")
_NO_CHANGE = ("__pycache__", "*.egg-info", ".ipynb_checkpoints")
_MARKS = ("pyvenv.cfg", "conda-meta", "latest/run.json")  # of an environment, or of other results
# A shallow clone has one branch, so `--unshallow` alone would not bring the base.
DEEPEN = (
    "This clone is shallow: run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, "
    "or give actions/checkout `fetch-depth: 0`."
)


class GitError(UsageError):
    pass


@dataclass(frozen=True)
class Base:
    name: str
    commit: str  # the merge base
    tip: str  # the commit that `name` names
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


def commit_of(repository: Path, name: str) -> str:
    """The commit that a revision names, or "" if this clone lacks it."""
    # In two steps, since ":/text" would swallow the suffix.
    found = ask(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
    return found and ask(repository, "rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")


def is_shallow(repository: Path) -> bool:
    return ask(repository, "rev-parse", "--is-shallow-repository") == "true"


def usual_bases(repository: Path) -> list[str]:
    """The names that the pull request's branch may have, or else the default branch."""
    if target := os.environ.get("GITHUB_BASE_REF"):
        return [f"origin/{target}", target]
    default = ask(repository, "symbolic-ref", "--short", "refs/remotes/origin/HEAD")
    return list(dict.fromkeys(filter(None, (default, "main", "origin/main", "master", "origin/master"))))


def find_base(repository: Path, given: str | None) -> Base:
    """The merge base of HEAD and `given`, which defaults to the pull request's or the default branch."""
    if not commit_of(repository, "HEAD"):
        raise UsageError(f"{repository} has no commit yet, so there is nothing to compare with")
    names = usual_bases(repository) if given is None else [given, f"origin/{given}"]
    for name in names:
        if tip := commit_of(repository, name):
            if fork := ask(repository, "merge-base", tip, "HEAD"):
                return Base(name, fork, tip)
            # A shallow clone hides the parents, but the commit still names them.
            if f"\nparent {tip}\n" in git(repository, "cat-file", "commit", "HEAD").partition("\n\n")[0]:
                return Base(name, tip, tip)
            note = f"No common ancestor with {name} was found, so its tip is the base."
            return Base(name, tip, tip, f"{note} {DEEPEN}" if is_shallow(repository) else note)
    advice = DEEPEN if is_shallow(repository) else "Fetch it, or name another with --base."
    if os.environ.get("GITHUB_REF", "").endswith("/merge") and commit_of(repository, "HEAD^2"):
        advice += " For the merge commit of a pull request, `--base HEAD~1` will do."
    raise UsageError(f"{repository} has no revision {' or '.join(map(repr, names))}. {advice}")


def uncommitted(repository: Path, results: Path) -> tuple[list[str], list[str]]:
    """The changed files that git tracks, and the untracked ones but for results, caches and environments."""
    apart = [f":(exclude,glob)**/{folder}/**" for folder in _NO_CHANGE]
    if repository in results.parents:
        apart.append(f":(exclude,literal){results.relative_to(repository)}")
    options = (
        "--porcelain",
        "-z",
        "--no-renames",
        "--untracked-files=normal",
        "--ignore-submodules=untracked",
    )
    entries = list(filter(None, git(repository, "status", *options, "--", ".", *apart).split("\0")))
    untracked = [entry[3:] for entry in entries if entry.startswith("??")]
    return (
        [entry[3:] for entry in entries if not entry.startswith("??")],
        [name for name in untracked if not any(os.path.lexists(repository / name / m) for m in _MARKS)],
    )


def describe_head(repository: Path, results: Path) -> dict[str, object]:
    """The commit, branch and dirtiness for run.json. Untracked files count, since ops may import them."""
    return {
        "commit": git(repository, "rev-parse", "HEAD"),
        "branch": ask(repository, "branch", "--show-current") or None,
        "dirty": any(uncommitted(repository, results)),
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
    for path, pinned in _submodules(repository, commit):
        inner = repository / path
        if (inner / ".git").exists() and ask(inner, "cat-file", "-t", pinned) == "commit":
            yield from export(inner, pinned, destination / path)
        else:
            yield (
                f"The base lacks the submodule {path}, whose commit {pinned[:10]} has not been fetched. "
                "Check it out with its history."
            )


def stale_submodules(repository: Path) -> Iterator[str]:
    """A note for each submodule that is checked out at another commit than the working tree records."""
    for path, pinned in _submodules(repository, "HEAD"):
        if (repository / path / ".git").exists() and (now := commit_of(repository / path, "HEAD")) != pinned:
            yield (
                f"The working tree has the submodule {path} at {now[:10]}, but HEAD names {pinned[:10]}. "
                "Unless that is the change, run `git submodule update`."
            )


def _submodules(repository: Path, commit: str) -> Iterator[tuple[str, str]]:
    """Each submodule's path and commit."""
    for entry in git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        about, _, path = entry.partition("\t")
        if about.startswith(_SUBMODULE):
            yield path, about.split()[2]


def ignored_modules(repository: Path) -> list[str]:
    """The Python files that git ignores, apart from those in folders that it ignores whole."""
    return [name for name in git(repository, *_IGNORED).split("\0") if name.endswith(".py")]


def ignored(repository: Path, names: list[str]) -> list[str]:
    """Those of these files that git ignores."""
    listing = set(git(repository, *_IGNORED).split("\0")) if names else set()
    return [name for name in names if name in listing or any(f"{p}/" in listing for p in Path(name).parents)]
