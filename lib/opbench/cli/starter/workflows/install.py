"""For opbench's workflows: install opbench, requirements.txt and this repository's package in a venv."""

import os
import subprocess
import sys
from pathlib import Path

OPBENCH = ["-r", ".github/opbench.txt"]


def succeeds(*command: str) -> bool:
    print("+", *command, flush=True)
    return subprocess.run(command, check=False).returncode == 0


def run(*command: str) -> None:
    if not succeeds(*command):
        sys.exit(f"failed: {' '.join(command)}")


def text(name: str) -> str:
    return Path(name).read_text(encoding="utf-8") if Path(name).is_file() else ""


def install_package(install: list[str], settings: dict) -> None:
    """In place, so that the base of a pull request imports its own files."""
    tools = settings.get("tool", {})
    if not (tools.get("poetry", {}).get("package-mode", True) and tools.get("uv", {}).get("package", True)):
        return
    requires = settings.get("build-system", {}).get("requires", [])
    # An extension must be built against the torch that will load it.
    needs_torch = "torch" in " ".join([text("setup.py"), *requires])
    if needs_torch or "ext_modules" in text("setup.py"):  # the base's extension is built in this venv too
        run(*install, "setuptools", "wheel", "ninja", *requires)
        run(*install, *OPBENCH)  # a build may pin an older numpy than opbench can use
    if not (text("setup.py") or "build-system" in settings or "project" in settings):
        return
    if succeeds(*install, *(["--no-build-isolation"] if needs_torch else []), "--editable", "."):
        return
    if text("setup.py") or "build-system" in settings:
        sys.exit(
            "This repository's package could not be installed. If this runner lacks a tool such as nvcc, "
            "set the repository variable OPBENCH_RUNNER to one that has it. If your ops can do without "
            "the package, remove the call of install_package from .github/opbench/install.py."
        )
    print("pyproject.toml names no build system, so its dependencies will have to do.")


def main(venv: Path) -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(f"opbench needs Python 3.11 or later, and this runner's python3 is {sys.version.split()[0]}")
    import tomllib

    settings = tomllib.loads(text("pyproject.toml"))
    if all(line.strip()[:1] in ("", "#") for line in text(OPBENCH[1]).splitlines()):
        sys.exit(f"{OPBENCH[1]} does not say where opbench comes from: delete it, and run `opbench init`")
    python = venv / "bin/python"
    if not (python.exists() and (venv / "bin/pip").exists()):
        run("python3", "-I", "-m", "venv", "--clear", str(venv))
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    install = [str(python), "-I", "-m", "pip", "install"]
    # Forced, since pip keeps an installed opbench whose version is the same, whatever its commit.
    run(*install, "--force-reinstall", "--no-deps", *OPBENCH)
    # Before opbench's own needs, so that a torch that the repository pins is the only one downloaded.
    if text("requirements.txt"):
        run(*install, "-r", "requirements.txt")
    run(*install, *OPBENCH, *settings.get("project", {}).get("dependencies", []))
    install_package(install, settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
