"""Commit a comment's plots to a branch: GitHub strips embedded images, and has no API for attachments.

The branch is one commit, which each post replaces, so that plots that no comment shows take no room.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opbench.report.github.client import ATTEMPTS, Client, PostError
from opbench.report.github.destination import Destination

BRANCH = "opbench-plots"
CLOSED_KEPT = 20  # the newest closed pull requests that keep their plots
_SETTLING_SECONDS = 2  # longer than another job takes from its last look at the branch to its write
_LARGEST_BYTES = 2 << 20
_PNG = b"\x89PNG\r\n\x1a\n"
_Entry = dict[str, str]  # a file in a git tree


def read(files: Mapping[str, Path]) -> dict[str, bytes]:
    """The contents of the files that are real PNGs: a fork may have put a link to any file there."""
    plain = {op: file for op, file in files.items() if file.is_file() and file.resolve() == file}
    contents = {op: file.read_bytes() for op, file in plain.items() if file.stat().st_size <= _LARGEST_BYTES}
    return {op: data for op, data in contents.items() if data.startswith(_PNG)}


def publish(client: Client, where: Destination, folder: str, plots: Mapping[str, bytes]) -> dict[str, str]:
    """Make these the plots of a comment's folder, and give their addresses.

    The folder is NUMBER or NUMBER/LABEL. Each plot is named by its content, so no cache is stale.
    """
    branch = _Branch(client, where)
    paths = {op: f"{folder}/{hashlib.sha256(data).hexdigest()[:16]}.png" for op, data in plots.items()}
    own = {paths[op]: branch.upload(paths[op], data) for op, data in plots.items()}
    # GitHub cannot replace a commit on condition that it is still the tip. So look again after writing.
    for attempt in range(ATTEMPTS + 1):
        tip = branch.tip()
        files = branch.files(tip) if tip else {}
        others = {path: entry for path, entry in files.items() if path.rpartition("/")[0] != folder}
        if files.keys() - others.keys() == own.keys():
            break
        if attempt == ATTEMPTS:
            raise PostError(f"other jobs keep replacing the branch {BRANCH}")
        try:
            branch.replace(tip, [*_still_wanted(client, where, others), *own.values()])
        except PostError as error:  # another job may have moved or made the branch meanwhile
            if error.status not in (409, 422) or attempt == ATTEMPTS - 1:
                raise
        client.sleep(_SETTLING_SECONDS)
    # Not the raw host, which shows nothing of a private repository.
    return {
        op: f"{where.server}/{where.repository}/blob/{BRANCH}/{path}?raw=true" for op, path in paths.items()
    }


def _still_wanted(client: Client, where: Destination, files: dict[str, _Entry]) -> list[_Entry]:
    """All but the plots of older closed pull requests."""
    numbers = {path: int(found[1]) for path in files if (found := re.match(r"([0-9]+)/", path))}
    closed = set(numbers.values())
    if len(closed) > CLOSED_KEPT:
        closed -= {pull["number"] for pull in where.open_pull_requests(client)}
    dropped = set(sorted(closed, reverse=True)[CLOSED_KEPT:])
    return [entry for path, entry in files.items() if numbers.get(path) not in dropped]


class _Branch:
    def __init__(self, client: Client, where: Destination) -> None:
        self.client, self.git = client, f"/repos/{where.repository}/git"

    def upload(self, path: str, data: bytes) -> _Entry:
        blob = self._create("blobs", content=base64.b64encode(data).decode(), encoding="base64")
        return {"path": path, "mode": "100644", "type": "blob", "sha": blob}

    def tip(self) -> str | None:
        try:
            return self.client.request("GET", f"{self.git}/ref/heads/{BRANCH}")["object"]["sha"]
        except PostError as error:
            if error.status != 404:
                raise
            return None

    def files(self, commit: str) -> dict[str, _Entry]:
        tree = self.client.request("GET", f"{self.git}/commits/{commit}")["tree"]["sha"]
        entries = self.client.request("GET", f"{self.git}/trees/{tree}?recursive=1")["tree"]
        return {
            entry["path"]: {key: entry[key] for key in ("path", "mode", "type", "sha")}
            for entry in entries
            if entry["type"] != "tree"
        }

    def replace(self, tip: str | None, entries: list[_Entry]) -> None:
        """Put a commit of these files in the place of `tip`, unless the branch has moved on."""
        contents = {"message": "Plots for pull requests", "tree": self._create("trees", tree=entries)}
        commit = self._create("commits", **contents, parents=[])
        if tip is None:
            self.client.request("POST", f"{self.git}/refs", {"ref": f"refs/heads/{BRANCH}", "sha": commit})
        elif self.tip() == tip:
            try:
                self._move(commit, force=True)
            except PostError as error:  # a rule of the repository may forbid force pushes
                if error.status not in (403, 409, 422):
                    raise
                self._move(self._create("commits", **contents, parents=[tip]), force=False)

    def _create(self, kind: str, **body: Any) -> str:
        return self.client.request("POST", f"{self.git}/{kind}", body)["sha"]

    def _move(self, commit: str, *, force: bool) -> None:
        self.client.request("PATCH", f"{self.git}/refs/heads/{BRANCH}", {"sha": commit, "force": force})
