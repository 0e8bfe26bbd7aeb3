"""Where a comment goes: the server, the repository and the pull request."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from opbench.errors import UsageError
from opbench.report.github.client import Client, PostError

TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NAME = r"(?!\.\.?(?:/|$))[\w.-]+/(?!\.\.?$)[\w.-]+"


@dataclass(frozen=True)
class Destination:
    api: str
    server: str
    repository: str  # owner/name
    number: int | None  # None: it is looked up
    token: str = field(repr=False)
    finished_workflow: dict[str, Any] | None = None  # the workflow_run event that started this job

    @classmethod
    def from_environment(cls, repository: str | None, number: int | None, remote: str) -> "Destination":
        """From the arguments, else from what Actions sets, else from the URL of the git remote."""
        api = _address("GITHUB_API_URL", "https://api.github.com")
        server = _address("GITHUB_SERVER_URL", "https://github.com")
        repository = repository or os.environ.get("GITHUB_REPOSITORY") or _of_remote(remote, server)
        if not re.fullmatch(_NAME, repository, re.ASCII):
            raise UsageError(f"the repository must be given as OWNER/NAME, not {repository!r}")
        event = _event()
        ref = re.fullmatch(r"refs/pull/(\d+)/\w+", os.environ.get("GITHUB_REF", ""))
        number = number or (event.get("pull_request") or {}).get("number") or (int(ref[1]) if ref else None)
        return cls(api, server, repository, number, _token(), event.get("workflow_run"))

    def find_pull_request(self, client: Client, commit: str, branch: str | None) -> int | None:
        """The pull request's number. None when a newer push has overtaken the workflow that measured."""
        if self.number:
            return self.number
        listing = f"/repos/{self.repository}/pulls?state=open"
        if workflow := self.finished_workflow:
            # From the event, never from the run folder: a fork could name any pull request in that.
            owner = ((workflow.get("head_repository") or {}).get("owner") or {}).get("login")
            query = urlencode({"head": f"{owner}:{workflow['head_branch']}"})
            pulls = client.pages(f"{listing}&{query}")
            return next(
                (pull["number"] for pull in pulls if pull["head"]["sha"] == workflow["head_sha"]), None
            )
        everything = list(client.pages(listing))
        own = [
            pull
            for pull in everything
            if (pull["head"].get("repo") or {}).get("full_name") == self.repository
        ]
        found = [pull for pull in everything if pull["head"]["sha"] == commit]
        found = found or [pull for pull in own if pull["head"]["ref"] == branch]
        if len(found) != 1:
            count = "several open pull requests" if found else "no open pull request"
            raise PostError(f"{self.repository} has {count} for {branch or commit[:10]}; name one with --pr")
        return found[0]["number"]


def _token() -> str:
    for name in TOKEN_VARIABLES:
        if token := os.environ.get(name, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise UsageError(f"{name} holds characters that no token has")
            return token
    raise UsageError("posting needs a token in GITHUB_TOKEN or GH_TOKEN, such as that of `gh auth token`")


def _address(variable: str, default: str) -> str:
    address = (os.environ.get(variable) or default).strip().rstrip("/")
    try:
        parts = urlsplit(address)
        is_safe = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in _LOOPBACK)
        if (
            is_safe
            and parts.hostname
            and parts.port != 0
            and re.fullmatch(r"[\w:/.\[\]-]+", address, re.ASCII)
        ):
            return address
    except ValueError:
        pass
    raise UsageError(f"{variable} must be a plain https address, such as {default}")


def _of_remote(remote: str, server: str) -> str:
    # The URL stays out of the message, since it may hold a password.
    host = re.escape(urlsplit(server).hostname or "")
    if found := re.search(rf"(?:^|[@/]){host}(?::\d+/|[:/])([^/]+/[^/]+?)(?:\.git)?/?$", remote):
        return found[1]
    raise UsageError(
        f"the git remote `origin` is not on {server}; name the repository with --repo OWNER/NAME"
    )


def _event() -> dict[str, Any]:
    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        return {}
    try:
        event = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read GITHUB_EVENT_PATH ({path}): {error}") from None
    return event if isinstance(event, dict) else {}
