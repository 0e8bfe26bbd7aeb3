"""Check out and build the base revision, and warn where base and head would run the same code."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from opbench.errors import UsageError
from opbench.pr import git
from opbench.pr.launch import Request
from opbench.targets.checkout import Checkout
from opbench.targets.loading import split_file_source
from opbench.targets.target import Target


def prepare_base(request: Request, checkout: Checkout) -> list[str]:
    """Write the base's files into `checkout` and build them. Returns notes for the report."""
    notes = list(git.export(checkout.repository, request.base_commit, checkout.root))
    if request.build:
        print(f"Building the base: {request.build}", file=sys.stderr)
        done = subprocess.run(request.build, shell=True, cwd=checkout.root, stdout=sys.stderr, check=False)
        if done.returncode in (126, 127):
            raise UsageError(f"--build: the shell could not run {request.build!r}")
        if done.returncode:
            notes.append(f"The base's build failed with exit code {done.returncode}.")
    if unbuilt := git.copy_generated_files(checkout.repository, checkout.root):
        advice = "" if request.build else " Give --build the command that makes it."
        notes.append(f"The working tree has a built {', '.join(unbuilt[:3])}, and the base has not.{advice}")
    return notes


def shared_code(targets: list[Target], checkout: Checkout) -> Iterator[str]:
    """A note for each op or package that both sides would import from the same place."""
    for target in targets:
        source = target.source or ""
        file = split_file_source(source)
        is_builtin = not file and ":" not in source
        if (file and not checkout.holds(file[0])) or (is_builtin and not checkout.holds_opbench):
            yield f"{target.name} is defined outside this repository, so both sides share that definition."
    for package in _installed_copies(checkout):
        yield (
            f"{package} is installed from this repository as a copy, which both sides may import in place "
            "of their own. Install it with `pip install -e`."
        )


def _installed_copies(checkout: Checkout) -> set[str]:
    found = set()
    for distribution in metadata.distributions():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            origin = json.loads(distribution.read_text("direct_url.json") or "")
            folder = Path(unquote(urlsplit(origin["url"]).path))
            if not origin["dir_info"].get("editable") and checkout.holds(folder):
                found.add(distribution.name)
    return found
