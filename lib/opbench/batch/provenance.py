"""Which code a run measured: its commit, the files that its params name, and all that its jobs loaded."""

import subprocess
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from opbench.params import bundled
from opbench.sources import changes, journal, source
from opbench.sources.places import Place, place_of
from opbench.sources.source import digest, sources_under
from opbench.store import Run
from opbench.store.journal import Journal
from opbench.targets.sources import Source, is_file


def commit(folder: Path) -> dict[str, Any]:
    """The git commit that `folder` is checked out at. Remotes are not recorded."""
    head = _git(folder, "rev-parse", "HEAD")
    changes = _git(folder, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    branch = _git(folder, "branch", "--show-current")
    return {"commit": head or None, "branch": branch or None, "dirty": bool(changes)}


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def digests(params: Mapping[str, Any]) -> dict[str, str]:
    """Name -> digest, for opbench itself and for each file that the params name."""
    own = [*sources_under(bundled.PACKAGE), *sorted(bundled.folder("notebooks").glob("*.ipynb"))]
    files = [path for text in params["ops"] for path in _files_of_target(text)]
    files += [Path(entry["path"]) for entry in params.get("notebooks", [])]
    return {"opbench": digest(*own)} | {str(path): digest(path) for path in files if path not in own}


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def changed_code(run: Run) -> list[str]:
    """The files and packages that are not as the run first found them. Call it where the run was started."""
    first = {each.name: each for each in reversed(_loaded(run)) if each.name not in run.meta["code"]}
    now = {name: digest(Path(name)) for name in run.meta["code"]}  # older runs name more than the params do
    named = changed(run.meta["code"], now | digests(run.meta["params"]))
    return [*named, *changes.in_place(sorted(first.values()))]


def mixed_code(run: Run) -> list[str]:
    """The files and packages of which the run's jobs loaded more than one version."""
    first, loaded = dict(run.meta["code"]), _loaded(run)
    return sorted({each.name for each in loaded if first.setdefault(each.name, each.version) != each.version})


def _loaded(run: Run) -> list[source.Source]:
    return journal.read(Journal(run.path, job["name"]).sources for job in run.meta.get("jobs", []))


def _files_of_target(text: str) -> list[Path]:
    """A target's files. An installed package counts whole, since it may be reinstalled under one version."""
    parsed = Source.parse(text)
    if is_file(parsed.place) or ":" not in text:
        return parsed.files
    spec = PathFinder.find_spec(parsed.place.partition(".")[0], sys.path)
    if not (spec and spec.origin and place_of(spec.origin) is Place.INSTALLED):
        return parsed.files
    package = [
        path for folder in spec.submodule_search_locations or () for path in sources_under(Path(folder))
    ]
    return [*(package or [Path(spec.origin)]), *parsed.files]
