"""Commit a comment's plots to a branch: GitHub strips embedded images, and has no API for attachments."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path

from opbench.report.github.client import ATTEMPTS, Client, PostError
from opbench.report.github.destination import Destination

BRANCH = "opbench-plots"
_LARGEST_BYTES = 2 << 20
_PNG = b"\x89PNG\r\n\x1a\n"


def read(files: Mapping[str, Path]) -> dict[str, bytes]:
    """The contents of the files that are real PNGs: a fork may have put a link to any file there."""
    plain = {op: file for op, file in files.items() if file.is_file() and file.resolve() == file}
    contents = {op: file.read_bytes() for op, file in plain.items() if file.stat().st_size <= _LARGEST_BYTES}
    return {op: data for op, data in contents.items() if data.startswith(_PNG)}


def publish(client: Client, where: Destination, number: int, plots: Mapping[str, bytes]) -> dict[str, str]:
    """Upload the plots, and give their addresses. Each is named by its content, so no cache is stale."""
    git = f"/repos/{where.repository}/git"
    paths = {op: f"{number}/{hashlib.sha256(data).hexdigest()[:16]}.png" for op, data in plots.items()}
    entries = {}
    for op, data in plots.items():
        blob = client.request(
            "POST", f"{git}/blobs", {"content": base64.b64encode(data).decode(), "encoding": "base64"}
        )
        entries[paths[op]] = {"path": paths[op], "mode": "100644", "type": "blob", "sha": blob["sha"]}
    for attempt in range(ATTEMPTS):
        try:
            _commit(client, git, list(entries.values()), f"Plots for pull request {number}")
            break
        except PostError as error:  # another job may have moved or made the branch meanwhile
            if error.status not in (409, 422) or attempt == ATTEMPTS - 1:
                raise
    # Not the raw host, which shows nothing of a private repository.
    return {
        op: f"{where.server}/{where.repository}/blob/{BRANCH}/{path}?raw=true" for op, path in paths.items()
    }


def _commit(client: Client, git: str, entries: list[dict[str, str]], message: str) -> None:
    try:
        parents = [client.request("GET", f"{git}/ref/heads/{BRANCH}")["object"]["sha"]]
    except PostError as error:
        if error.status != 404:
            raise
        parents = []  # it shares no history with the code, so it can be deleted at any time
    old = (
        {"base_tree": client.request("GET", f"{git}/commits/{parents[0]}")["tree"]["sha"]} if parents else {}
    )
    tree = client.request("POST", f"{git}/trees", old | {"tree": entries})["sha"]
    if tree == old.get("base_tree"):
        return
    commit = client.request("POST", f"{git}/commits", {"message": message, "tree": tree, "parents": parents})
    if parents:
        client.request("PATCH", f"{git}/refs/heads/{BRANCH}", {"sha": commit["sha"], "force": False})
    else:
        client.request("POST", f"{git}/refs", {"ref": f"refs/heads/{BRANCH}", "sha": commit["sha"]})
