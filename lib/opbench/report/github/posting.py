"""Create the pull request's one comment, or update it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opbench.errors import describe_error
from opbench.report.github import images
from opbench.report.github.client import ATTEMPTS, Client, PostError
from opbench.report.github.destination import Destination
from opbench.report.pr import comment
from opbench.report.pr.outcome import Outcome
from opbench.store import Run
from opbench.store.files import slug


@dataclass(frozen=True)
class Posted:
    message: str
    plots: dict[str, str] = field(default_factory=dict)  # addresses, by op


def post(
    run: Run, where: Destination, label: str = "", sleep: Callable[[float], None] = time.sleep
) -> Posted:
    """Post the run's comment, or raise PostError. It is written anew, so a fork cannot choose its markup."""
    try:
        return _post(run, where, label, Client(where.api, where.token, sleep))
    except (KeyError, TypeError, AttributeError) as error:
        raise PostError(
            f"{where.api} does not answer as GitHub's API does ({describe_error(error)})"
        ) from None


def _post(run: Run, where: Destination, label: str, client: Client) -> Posted:
    outcome = Outcome.load(run.path)
    number = where.find_pull_request(client, outcome.head_commit, run.meta.get("branch"))
    if number is None:
        return Posted("Nothing was posted: no open pull request is still at the commit that was measured.")
    own = _OwnComment(client, where.repository, number, label)
    existing = own.find()  # first, so that a wrong number uploads nothing
    plots, remark = {}, ""
    if contents := images.read(outcome.plot_files(run.path)):
        try:
            plots = images.publish(client, where, number, contents)
        except PostError as error:
            if error.status == 429:
                raise
            remark = f"The plots could not be uploaded, and are in the run's folder. {error}"
    posted = own.write(comment.render(outcome, plots, remark), existing)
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
