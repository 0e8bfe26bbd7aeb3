"""Which commit `opbench pr` takes as the base. One that is the working tree is refused, with a remedy."""

import re
import shlex

import pytest
from repositories import commit, git, start, write

from opbench import cli
from opbench.errors import UsageError
from opbench.pr import launch


@pytest.fixture
def pr(monkeypatch):
    """Runs the command up to where it would measure, and returns what it would compare."""

    def run(folder, *words):
        requests = []
        monkeypatch.chdir(folder)
        monkeypatch.setattr(launch, "measure", lambda asked: requests.append(asked) or launch.Ending(None, 0))
        cli._call(["pr", *words])
        return requests[0]

    return run


@pytest.fixture
def origin(tmp_path):
    """A repository on `main`, and the commits of `main`, after which `topic` has two more."""
    folder = tmp_path / "origin"
    commits = [start(folder, {"params.yaml": "ops: kernels.py", ".gitignore": "generated.py"})]
    for branch, name in (("main", "one"), ("topic", "two"), ("topic", "three")):
        git(folder, "switch", "-C", branch)
        write(folder, {name: ""})
        commits.append(commit(folder))
    git(folder, "switch", "main")
    return folder, commits[:2]


def refusal(pr, folder, *words):
    with pytest.raises(UsageError) as caught:
        pr(folder, *words)
    return str(caught.value)


def advised(message, first_word):
    """The words of the command or option that the message advises."""
    return shlex.split(re.search(f"`({first_word} [^`]*)`", message)[1])


def test_a_clean_tree_is_refused_and_any_real_change_is_compared(pr, origin):
    folder, (first, second) = origin
    litter = ["generated.py", "results/x", "old/latest/run.json", "a/__pycache__/b.pyc", "env/pyvenv.cfg"]
    write(folder, dict.fromkeys([*litter, "a.egg-info/PKG-INFO"], ""))
    for words in ([], ["--base", "HEAD"], ["--base", second]):
        message = refusal(pr, folder, *words)
        assert "same commit" in message and "git ignores" in message
    assert "`--base HEAD~1`" in message and pr(folder, "--base", "HEAD~1").base_commit == first

    git(folder, "config", "status.showUntrackedFiles", "no")
    write(folder, {"new.py": ""})
    assert pr(folder).notes == ["The two sides differ only in untracked files: new.py."]
    write(folder, {"one": "edited"})
    assert (pr(folder).base_commit, pr(folder).notes) == (second, [])


def test_a_branch_needs_a_commit_that_the_base_lacks_though_it_change_no_file(pr, origin):
    folder, (first, second) = origin
    git(folder, "switch", "-c", "new", first)
    assert "no commit that main lacks" in refusal(pr, folder)
    commit(folder)
    assert (pr(folder).base_commit, pr(folder).notes) == (first, ["The two commits hold the same files."])

    git(folder, "switch", "main")
    commit(folder)
    git(folder, "merge", "--no-edit", "topic")
    commit(folder)
    git(folder, "switch", "topic")
    message = refusal(pr, folder)
    assert "already merged" in message and pr(folder, *advised(message, "--base")).base_commit == second


def test_unpushed_commits_on_main_are_compared_with_the_remote(pr, origin, tmp_path):
    git(tmp_path, "clone", origin[0], "clone")
    commit(tmp_path / "clone")
    message = refusal(pr, tmp_path / "clone", "--base", "main")
    assert advised(message, "--base") == ["--base", "origin/main"]


@pytest.mark.parametrize("checked_out", ["main", "topic"])
def test_the_remedy_for_a_clone_of_depth_one_works(pr, origin, tmp_path, checked_out):
    git(origin[0], "switch", checked_out)
    git(tmp_path, "clone", "--depth=1", "--branch=topic", origin[0].as_uri(), "clone")
    message = refusal(pr, tmp_path / "clone")
    assert "fetch-depth: 0" in message
    git(tmp_path / "clone", *advised(message, "git")[1:])
    assert pr(tmp_path / "clone", "--base", "main").base_commit == origin[1][1]


def test_the_detached_merge_commit_of_a_pull_request(pr, origin, tmp_path, monkeypatch):
    folder, (_, main) = origin
    git(folder, "switch", "-c", "merged")
    git(folder, "merge", "--no-ff", "--no-edit", "topic")
    git(tmp_path, "clone", "--depth=1", folder.as_uri(), "clone")
    git(clone := tmp_path / "clone", "switch", "--detach")
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    monkeypatch.setenv("GITHUB_REF", "refs/pull/7/merge")
    assert "fetch-depth: 0" in refusal(pr, clone, "--base", main)
    git(clone, "fetch", "--depth=1", "origin", "main:refs/remotes/origin/main")
    assert (pr(clone).base_commit, pr(clone).notes) == (main, [])

    git(clone, "update-ref", "-d", "refs/remotes/origin/main")
    git(clone, "fetch", "--depth=2", "origin", "merged")
    assert pr(clone, *advised(refusal(pr, clone), "--base")).base_commit == main


def test_the_base_is_where_the_branch_left_it(pr, origin):
    folder, (_, fork) = origin
    commit(folder)
    git(folder, "switch", "topic")
    assert pr(folder).base_commit == fork
    assert all("has no revision" in refusal(pr, folder, f"--base={name}") for name in ("nowhere", "--all"))
