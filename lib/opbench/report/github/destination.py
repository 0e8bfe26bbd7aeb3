"""Where a comment goes: the server, the repository and the pull request."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from opbench.errors import UsageError
from opbench.report.github import hosts
from opbench.report.github.client import Client, PostError


@dataclass(frozen=True)
class Push:
    """The push that a workflow measured. It is from the event, since a fork could name any in its run."""

    label: str  # owner:branch
    commit: str
    run_id: str

    @classmethod
    def of(cls, event: dict[str, Any]) -> "Push | None":
        if run := event.get("workflow_run"):
            owner = ((run.get("head_repository") or {}).get("owner") or {}).get("login")
            return cls(f"{owner}:{run.get('head_branch')}", run.get("head_sha", ""), str(run.get("id", "")))
        head = (event.get("pull_request") or {}).get("head") or {}
        if "label" in head and "sha" in head:
            return cls(head["label"], head["sha"], os.environ.get("GITHUB_RUN_ID", ""))
        return None


@dataclass(frozen=True)
class Destination:
    api: str
    server: str
    repository: str  # owner/name
    number: int | None  # None: it is looked up
    token: str = field(repr=False)
    push: Push | None = None

    @classmethod
    def from_environment(cls, repository: str | None, number: int | None, remote: str) -> "Destination":
        """From the arguments, else from what Actions sets, else from the URL of the git remote."""
        found = hosts.find_repository(repository, hosts.Remote.parse(remote), os.environ)
        token, event = hosts.find_token(found.server, os.environ), _event()
        ref = re.fullmatch(r"refs/pull/(\d+)/\w+", os.environ.get("GITHUB_REF", ""))
        number = number or (event.get("pull_request") or {}).get("number") or (int(ref[1]) if ref else None)
        return cls(found.api, found.server, found.name, number, token, Push.of(event))

    @property
    def full_name(self) -> str:
        """The repository, as `--repo` takes it."""
        return f"{self.server.removeprefix('https://')}/{self.repository}"

    def open_pull_requests(self, client: Client, **query: str) -> list[dict[str, Any]]:
        return list(client.pages(f"/repos/{self.repository}/pulls?{urlencode({'state': 'open'} | query)}"))

    def still_at(self, client: Client, push: Push) -> int | None:
        """The open pull request that is still at this push. None when a newer push has overtaken it."""
        pulls = self.open_pull_requests(client, head=push.label)
        numbers = [pull["number"] for pull in pulls if pull["head"]["sha"] == push.commit]
        return next((number for number in numbers if self.number in (None, number)), None)

    def find_pull_request(self, client: Client, commit: str, branch: str | None) -> int | None:
        """The pull request's number. None when a newer push has overtaken the workflow that measured."""
        if self.number:
            return self.number
        if self.push:
            return self.still_at(client, self.push)
        everything = self.open_pull_requests(client)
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


def _event() -> dict[str, Any]:
    if not (path := os.environ.get("GITHUB_EVENT_PATH")):
        return {}
    try:
        event = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read GITHUB_EVENT_PATH ({path}): {error}") from None
    return event if isinstance(event, dict) else {}
