"""Posting, against a stand-in on the loopback interface."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from github_stand_in import ACTIONS_TOKEN, BOT, FORK_TOKEN, PERSONAL_TOKEN, GitHub

import opbench
from opbench.errors import UsageError
from opbench.report.github import images, posting
from opbench.report.github.client import PostError
from opbench.report.github.destination import Destination
from opbench.report.pr.outcome import NEW_FAILURE, Finding
from opbench.store import Run

PNG = b"\x89PNG\r\n\x1a\n"
META = {"format_version": 1, "kind": "pr", "state": "complete", "tables": {}, "jobs": []}


@pytest.fixture
def post(github, outcome_of, tmp_path):
    """Posts a comparison whose plot holds its ratios. `post.waits` has the seconds it would have slept."""

    def post(ratios=(1.2,), number=7, label="", branch=None, sleep=None, **more):
        outcome = outcome_of(ratios, **more)
        outcome.save(tmp_path)
        for file in outcome.plot_files(tmp_path).values():
            file.parent.mkdir(exist_ok=True)
            if not file.is_symlink():
                file.write_bytes(PNG + repr(ratios).encode())
        where = Destination.from_environment(None, number, "")
        return posting.post(Run(tmp_path, {"branch": branch}), where, label, sleep or post.waits.append)

    post.waits = []
    return post


@pytest.mark.parametrize("token", [ACTIONS_TOKEN, PERSONAL_TOKEN])
def test_one_comment_is_made_and_then_updated_with_its_plot(github, post, monkeypatch, token):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    for ratio, words in ((1.2, "+20.0%"), (1.3, "+30.0%")):
        post([ratio])
        (comment,) = github.comments
        assert words in comment["body"]
        (path,) = re.findall(rf"!\[.*\]\(.*/blob/{images.BRANCH}/(.*)\?raw=true\)", comment["body"])
        assert base64.b64decode(github.files(images.BRANCH)[path]) == PNG + repr([ratio]).encode()


def test_writes_are_a_second_apart(github, post):
    seen = []
    post(sleep=lambda seconds: seen.append((len(github.requests), seconds)))
    paused = {count for count, seconds in seen if seconds >= 1}
    writes = [index for index, request in enumerate(github.requests) if not request.startswith("GET")]
    assert len(writes) > 1 and paused >= set(writes[1:])


def plot_folders(github):
    return sorted(path.rpartition("/")[0] for path in github.files(images.BRANCH))


def test_the_plots_branch_stops_growing(github, post):
    for ratio in (1.2, 1.3, 1.4):
        post([ratio])
        post([ratio], label="h100")
    assert (plot_folders(github), len(github.history(images.BRANCH))) == (["7", "7/h100"], 1)
    for number in range(10, 34):  # each is closed before the next is opened, while 7 stays open
        github.pulls[1:] = [github.pull(number, "team", "topic", "c" * 40)]
        post(number=number)
    assert plot_folders(github) == [*map(str, range(13, 34)), "7", "7/h100"]
    assert len(github.history(images.BRANCH)) == 1


def test_plots_are_posted_where_force_pushes_are_forbidden(github, post):
    github.forbids_force = True
    post([1.2])
    (address,) = post([1.3]).plots.values()
    assert [path in address for path in github.files(images.BRANCH)] == [True]


def test_our_comment_is_found_on_a_later_page_among_imitations(github, post):
    for _ in range(230):
        github.comment("<!-- opbench pr -->\nnot ours", {"login": "visitor", "type": "User"})
    github.comment("> <!-- opbench pr -->\na quotation", BOT)
    others = [each["body"] for each in github.comments]
    post([1.2])
    post([1.3])
    assert [each["body"] for each in github.comments[:-1]] == others
    assert "+30.0%" in github.comments[-1]["body"]


def test_each_label_has_its_own_comment(github, post):
    for label in ("", "h100", "a100", "h100", ""):
        post(label=label)
    assert len(github.comments) == 3


def test_a_huge_comparison_is_cut_to_fit(github, post):
    findings = [
        Finding(NEW_FAILURE, "op", f"k{n}", "é" * 999, "wrong", 1, "c", "x" * 5000) for n in range(500)
    ]
    post([1.5] * 3000 + [1] * 3000, findings=findings)
    (comment,) = github.comments
    assert "500 new failures" in comment["body"]
    assert comment["body"].count("<details>") == comment["body"].count("</details>")
    assert comment["body"].endswith("opbench pr op\n```\n")


@pytest.mark.parametrize(
    ("status", "message", "headers", "least"),
    [
        (429, "slow down", {"retry-after": 17}, 17),
        (403, "API rate limit exceeded", {"x-ratelimit-remaining": 0}, 100),
        (403, "You have exceeded a secondary rate limit", {}, 60),
    ],
)
def test_a_rate_limit_is_waited_out(github, post, status, message, headers, least):
    github.fail("POST .*/comments", status, message, headers | {"x-ratelimit-reset": int(time.time()) + 120})
    post()
    assert len(github.comments) == 1
    assert least <= max(post.waits) <= 121


def test_a_long_wait_is_left_for_later(github, post):
    github.fail("GET /user", 429, "slow down", {"retry-after": 3600})
    with pytest.raises(PostError, match="asks to wait 3600 s"):
        post()
    assert not post.waits


@pytest.mark.parametrize("after_doing_it", [False, True])
def test_a_server_error_neither_loses_nor_doubles_the_comment(github, post, after_doing_it):
    github.fail("POST .*/comments", 502, after_doing_it=after_doing_it)
    github.fail("GET .*/comments", 503, times=2)
    post()
    assert len(github.comments) == 1


def test_a_race_for_the_plots_branch_is_run_again(github, post):
    post([1.2])
    stale = github.refs[images.BRANCH]
    github.pulls.append(github.pull(8, "team", "topic", "c" * 40))

    def overwrite_once(seconds):  # as a job would that looked at the branch before our write
        if len(plot_folders(github)) == 2 and not post.waits:
            github.refs[images.BRANCH] = stale
            post.waits.append(seconds)

    post.waits.clear()
    post([1.3], number=8, sleep=overwrite_once)
    assert post.waits and plot_folders(github) == ["7", "8"]


def test_plots_that_cannot_be_uploaded_do_not_cost_the_comment(github, post):
    github.fail("POST .*/blobs", 403, "no", {"x-accepted-github-permissions": "contents=write"})
    post()
    assert "contents=write" in github.comments[0]["body"]
    assert "![" not in github.comments[0]["body"]


def test_a_link_in_place_of_a_plot_is_not_uploaded(github, post, tmp_path):
    (tmp_path / "private.png").write_bytes(PNG)
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/op-changes.png").symlink_to(tmp_path / "private.png")
    post()
    assert (len(github.comments), github.objects) == (1, {})


@pytest.mark.parametrize(
    ("token", "number", "words"),
    [
        ("ghp_expired", 7, "wrong or has expired"),
        (FORK_TOKEN, 7, "read-only"),
        (ACTIONS_TOKEN, 8, "not exist"),
    ],
)
def test_errors_name_the_cause_and_never_the_token(github, post, monkeypatch, token, number, words):
    monkeypatch.setenv("GITHUB_TOKEN", token)
    with pytest.raises(PostError, match=words) as caught:
        post(number=number)
    assert token not in str(caught.value)
    assert not github.comments


def test_the_token_does_not_follow_a_redirect_to_another_server(github, post):
    other = GitHub()
    try:
        github.fail("GET /user", 301, headers={"location": f"{other.url}/user"})
        with pytest.raises(PostError, match="the token is not sent"):
            post()
        assert not other.requests
    finally:
        other.close()


def test_the_token_for_this_machine_goes_through_no_proxy(github, post, monkeypatch):
    proxy = GitHub()
    try:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with contextlib.suppress(PostError):
            post()
        assert (proxy.requests, len(github.comments)) == ([], 1)
    finally:
        proxy.close()


@pytest.mark.parametrize(
    ("result", "left", "pushed", "words"),
    [
        ("failure", None, "a", "No result for aaaaaaaaaa.** The job failed"),
        ("timed_out", None, "a", "ran out of time"),
        ("success", "damaged", "a", "could not be read"),
        ("cancelled", "a pass", "a", "was cancelled"),  # the artifact of an earlier attempt
        ("failure", "a regression", "a", "+20.0%"),
        ("cancelled", None, "b", "Passed"),  # by a newer push, whose own job will post
    ],
)
def test_a_job_that_dies_replaces_the_old_comment(
    github, post, outcome_of, tmp_path, monkeypatch, result, left, pushed, words
):
    post([1])
    (folder := tmp_path / "run").mkdir()
    if left:
        (folder / "run.json").write_text("{" if left == "damaged" else json.dumps(META))
        outcome_of([1.2 if left == "a regression" else 1]).save(folder)
    event = {"id": 5, "head_repository": {"owner": {"login": "team"}}, "head_branch": "faster"}
    (tmp_path / "event.json").write_text(json.dumps({"workflow_run": event | {"head_sha": pushed * 40}}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    posting.post_job(folder, result, Destination.from_environment(None, None, ""), sleep=post.waits.append)
    (comment,) = github.comments
    assert words in comment["body"]


def test_the_pull_request_is_found_by_commit_or_by_our_own_branch(github, post):
    github.pulls += [github.pull(8, "fork", "topic", "c" * 40), github.pull(9, "team", "topic", "d" * 40)]
    post(number=None)
    post(number=None, head_commit="e" * 40, branch="topic")
    assert [each["number"] for each in github.comments] == [7, 9]
    with pytest.raises(PostError, match="no open pull request"):
        post(number=None, head_commit="e" * 40, branch="other")


@pytest.mark.parametrize(("pushed", "posted_on"), [("c" * 40, [8]), ("d" * 40, [])])
def test_a_forks_run_is_posted_where_the_event_says_with_no_package_installed(
    github, outcome_of, tmp_path, pushed, posted_on
):
    github.pulls.append(github.pull(8, "fork", "topic", pushed))
    outcome_of([1]).save(tmp_path)  # it claims the commit of pull request 7
    (tmp_path / "run.json").write_text(json.dumps(META))
    event = {"head_repository": {"owner": {"login": "fork"}}, "head_branch": "topic", "head_sha": "c" * 40}
    (tmp_path / "event.json").write_text(json.dumps({"workflow_run": event}))
    env = {
        "GITHUB_EVENT_PATH": str(tmp_path / "event.json"),
        "PYTHONPATH": str(Path(opbench.__file__).parents[1]),
    }
    command = [sys.executable, "-S", "-m", "opbench", "post", tmp_path]
    done = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [each["number"] for each in github.comments] == posted_on


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("GITHUB_TOKEN", "", "needs a token"),
        ("GITHUB_TOKEN", "two\nlines", "characters that no token has"),
        ("GITHUB_REPOSITORY", "../user", "OWNER/NAME"),
        ("GITHUB_API_URL", "ftp://127.0.0.1", "plain https address"),
    ],
)
def test_bad_settings_are_refused_before_any_request(github, monkeypatch, name, value, words):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words):
        Destination.from_environment(None, 7, "")
