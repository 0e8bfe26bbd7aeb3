"""Check out and build the base revision."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from opbench.errors import UsageError
from opbench.pr import git
from opbench.pr.launch import Request
from opbench.targets.checkout import Checkout
from opbench.targets.loading import split_file_source
from opbench.targets.target import Target


def prepare_base(request: Request, checkout: Checkout) -> list[str]:
    """Write the base's files into `checkout` and build them. Returns notes for the report."""
    notes = list(git.export(checkout.repository, request.base_commit, checkout.root))
    notes += git.stale_submodules(checkout.repository)
    _mend_links(checkout)
    if request.build:
        print(f"Building the base: {request.build}", file=sys.stderr)
        # A generator that imports its own package must not find the working tree's.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(checkout.import_path())}
        done = subprocess.run(
            request.build, shell=True, cwd=checkout.root, env=env, stdout=sys.stderr, check=False
        )
        if done.returncode in (126, 127):
            raise UsageError(f"--build: the shell could not run {request.build!r}")
        if done.returncode:
            notes.append(f"The base's build failed with exit code {done.returncode}.")
    return notes


def _mend_links(checkout: Checkout) -> None:
    """Point absolute links into the working tree at the base, and links out of it where they led."""
    for link in [path for path in checkout.root.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        place = Path(os.path.normpath(checkout.repository / link.parent.relative_to(checkout.root) / target))
        if target.is_absolute() or not place.is_relative_to(checkout.repository):
            link.unlink()
            link.symlink_to(checkout.twin(place))


def copy_ignored_modules(checkout: Checkout) -> dict[Path, int]:
    """Give the base the ignored Python files that it lacks. Returns each copy's time of change.

    A package may not import without its _version.py. Built libraries are not copied, since the base would
    then run the very kernels that it is to be compared with.
    """
    copies = {}
    for name in git.ignored_modules(checkout.repository):
        original, copy = checkout.repository / name, checkout.root / name
        if original.is_file() and copy.parent.is_dir() and not os.path.lexists(copy):
            shutil.copy2(original, copy)
            copies[copy] = copy.stat().st_mtime_ns
    return copies


def shared_builtins(targets: list[Target], checkout: Checkout) -> Iterator[str]:
    """A note for each built-in op, unless this is opbench's own repository."""
    for target in targets:
        source = target.source or ""
        if not (checkout.holds_opbench or ":" in source or split_file_source(source)):
            yield f"{target.name} is defined outside this repository, so both sides share that definition."
