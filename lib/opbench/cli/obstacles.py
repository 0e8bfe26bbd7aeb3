"""What in a repository would keep the workflows of `init` from working the first time."""

import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path

from opbench.cli.workflows import text_of
from opbench.pr import git


def find(folder: Path, needed: list[str]) -> Iterator[str]:
    """Each obstacle, with its remedy. `needed` are the files that the workflows read."""
    if git.ask(folder, "rev-parse", "--show-prefix"):
        root = git.ask(folder, "rev-parse", "--show-toplevel")
        yield f"GitHub reads workflows only at a repository's root. For them, run this in {shlex.quote(root)}"
    elif ignored := git.ask(folder, "check-ignore", "--", *needed).splitlines():
        yield f"The workflows need files that git ignores. Run: git add --force {shlex.join(ignored)}"
    if "CUDAExtension" in text_of(folder / "setup.py"):
        yield (
            "The workflows install your package, and GitHub's own runners have no nvcc for its extension. "
            "Set the repository variable OPBENCH_RUNNER to the label of a runner that has."
        )
    if _guesses_packages(folder):
        yield (
            "setuptools cannot tell your package from kernels/, params/ and notebooks/. Before you install "
            'it, name it in pyproject.toml: [tool.setuptools.packages.find] include = ["NAME*"]'
        )


def _guesses_packages(folder: Path) -> bool:
    """Whether setuptools looks for a flat project's packages, which it refuses beside folders like ours."""
    try:
        project = tomllib.loads(text_of(folder / "pyproject.toml"))
    except ValueError:
        return False
    backend = project.get("build-system", {}).get("build-backend", "setuptools")
    named = {"packages", "py-modules", "package-dir"} & project.get("tool", {}).get("setuptools", {}).keys()
    setup = text_of(folder / "setup.py") + text_of(folder / "setup.cfg")
    is_told = named or re.search(r"\b(packages|py_modules|package_dir)\b", setup) or (folder / "src").exists()
    return "project" in project and backend.startswith("setuptools") and not is_told
