"""Create the pull request's one comment, or update it."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opbench.errors import UsageError, describe_error
from opbench.report.github import images
from opbench.report.github.client import ATTEMPTS, Client, PostError
from opbench.report.github.destination import Destination
from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store import Run, load_run
from opbench.store.files import slug
from opbench.text import markdown

_ENDINGS = {
    "success": "finished, but its run could not be read",
    "failure": "failed before it gave one",
    "cancelled": "was cancelled, or ran out of time",
    "timed_out": "ran out of time",
    "startup_failure": "could not start",
}


@dataclass(frozen=True)
class Posted:
    message: str
    plots: dict[str, str] = field(default_factory=dict)  # addresses, by op


_OVERTAKEN = Posted("Nothing was posted: no open pull request is still at the commit that was measured.")


def post(
    run: Run, where: Destination, label: str = "", sleep: Callable[[float], None] = time.sleep
) -> Posted:
    """Post the run's comment, or raise PostError. It is written anew, so a fork cannot choose its markup."""
    outcome, client = Outcome.load(run.path), Client(where.api, where.token, sleep)
    with _expecting_github(where):
        number = where.find_pull_request(client, outcome.head_commit, run.meta.get("branch"))
        return _post(client, where, number, label, run.path, outcome) if number else _OVERTAKEN


def post_job(
    folder: Path,
    result: str,
    where: Destination,
    label: str = "",
    sleep: Callable[[float], None] = time.sleep,
) -> Posted:
    """Post what a job left in `folder`, or else that it gave no result. `result` is Actions' word for it."""
    if not (push := where.push):
        raise UsageError("--job-result is for a workflow that `pull_request` or `workflow_run` started")
    client = Client(where.api, where.token, sleep)
    with _expecting_github(where):
        if not (number := where.still_at(client, push)):
            return _OVERTAKEN
        try:
            run = load_run(folder)
            outcome = Outcome.load(run.path)
        except UsageError as error:
            print(f"The job left no result: {error}", file=sys.stderr)
        else:
            if result == "success" or not outcome.passed:  # or else the pass may be an earlier attempt's
                return _post(client, where, number, label, run.path, outcome)
        ending = _ENDINGS.get(result, f"ended with the result {markdown(result)}")
        log = f"{where.server}/{where.repository}/actions/runs/{push.run_id}"
        text = f"⚠️ **No result for {markdown(push.commit[:10])}.** The job {ending}. See [its log]({log}).\n"
        own = _OwnComment(client, where.repository, number, label)
        return Posted(f"Comment: {own.write(text, own.find())['html_url']}")


@contextlib.contextmanager
def _expecting_github(where: Destination) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise PostError(
            f"{where.api} does not answer as GitHub's API does ({describe_error(error)})"
        ) from None


def _post(client: Client, where: Destination, number: int, label: str, run: Path, outcome: Outcome) -> Posted:
    own = _OwnComment(client, where.repository, number, label)
    existing = own.find()  # first, so that a wrong number uploads nothing
    plots, remark = {}, ""
    if contents := images.read(outcome.plot_files(run)):
        try:
            plots = images.publish(
                client, where, f"{number}/{slug(label)}" if label else f"{number}", contents
            )
        except PostError as error:
            if error.status == 429:
                raise
            remark = f"The plots could not be uploaded, and are in the run's folder. {error}"
    text = comment.render(outcome, plots, remark)
    if where.push and where.push.commit != outcome.head_commit:  # GitHub's merge commit was measured
        text += f"\nThis is the result for the push of {markdown(where.push.commit[:10])}.\n"
    posted = own.write(text, existing)
    return Posted("\n".join(filter(None, (f"Comment: {posted['html_url']}", remark))), plots)


class _OwnComment:
    def __init__(self, client: Client, repository: str, number: int, label: str) -> None:
        self.client, self.issues = client, f"/repos/{repository}/issues"
        self.comments = f"{self.issues}/{number}/comments"
        self.marker = f"<!-- opbench pr {slug(label)} -->" if label else "<!-- opbench pr -->"
        self.login = self._login()

    def _login(self) -> str | None:
        """The token's user. None for the Actions token and other apps' tokens, which have none."""
        try:
            return self.client.request("GET", "/user")["login"]
        except PostError as error:
            if error.status not in (403, 404):
                raise
            return None

    def find(self) -> dict[str, Any] | None:
        """The comment that this token posted earlier, and not one that quotes or imitates it."""
        for found in self.client.pages(self.comments):
            author = found.get("user") or {}
            is_ours = author.get("login") == self.login if self.login else author.get("type") == "Bot"
            if is_ours and (found.get("body") or "").startswith(self.marker):
                return found
        return None

    def write(self, text: str, existing: dict[str, Any] | None) -> dict[str, Any]:
        body = {"body": f"{self.marker}\n{text}"}
        for attempt in range(1, ATTEMPTS + 1):
            try:
                if existing:
                    return self.client.request("PATCH", f"{self.issues}/comments/{existing['id']}", body)
                return self.client.request("POST", self.comments, body, repeatable=False)
            except PostError as error:
                # Someone has deleted it; or a server error came after the comment was made.
                if attempt == ATTEMPTS or not (error.status == 404 if existing else error.may_have_happened):
                    raise
            self.client.sleep(2**attempt)
            existing = self.find()
        raise AssertionError("the last attempt returns or raises")
