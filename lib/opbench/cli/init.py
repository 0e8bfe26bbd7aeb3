"""`init`: start a repository of the user's own ops."""

import json
import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from opbench.errors import UsageError
from opbench.params import bundled

_STARTER = Path(__file__).parent / "starter"
_NOTEBOOKS = (
    "tutorial",
    "explorer",
    "status",
    "validation",
    "benchmark",
    "profile",
    "report",
    "history",
    "model",
    "quantisation",
)


def init_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path(), metavar="DIR", help="default: the current folder")
    add(
        "--requirement",
        metavar="SPEC",
        help="how the workflows install opbench; default: a wheel of this copy",
    )
    add("--host", metavar="HOST", help="the GitHub that runs the workflows; default: the git remote's")


def init(given: Namespace) -> int:
    """Start a repository: an example op, params, notebooks and workflows. Never overwrites a file."""
    from opbench.cli import obstacles, workflows

    folder = given.folder.expanduser()
    if given.requirement and not given.requirement.isprintable():
        raise UsageError(f"--requirement must be one line, not {given.requirement!r}")
    github_files, advice = workflows.plan(folder, given.requirement, given.host)
    files = _starter_files() | {f"notebooks/{name}.ipynb": _notebook(name).encode() for name in _NOTEBOOKS}
    written = [name for name, data in (files | github_files).items() if _create(folder, name, data)]
    print(f"\nNext, in {shlex.quote(str(folder.resolve()))}:")
    print("  opbench check kernels/relu2.py\n  opbench run params/quick.yaml")
    print("  opbench virtual --on-demand jupyter lab notebooks/tutorial.ipynb", *advice, sep="\n")
    if ".gitignore" not in written:
        print("Have git ignore results/, where runs are kept.")
    for obstacle in obstacles.find(folder, [*_starter_files(), *github_files]):
        print(obstacle)
    return 0


def _create(folder: Path, name: str, data: bytes) -> bool:
    path = folder / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_new := not (path.exists() or path.is_symlink()):
            with path.open("xb") as file:
                file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror} ({error.filename})") from None
    print(f"wrote {name}" if is_new else f"kept  {name}, which exists")
    return is_new


def _starter_files() -> dict[str, bytes]:
    paths = sorted([*_STARTER.glob("kernels/*.py"), *_STARTER.glob("params/*.yaml")])
    files = {path.relative_to(_STARTER).as_posix(): path.read_bytes() for path in paths}
    # Stored under another name, since tools skip hidden files in a package.
    return files | {".gitignore": (_STARTER / "gitignore").read_bytes()}


def _notebook(name: str) -> str:
    """A bundled notebook, whose parameters point at the repository's own op."""
    notebook = json.loads(bundled.notebook(name).read_text(encoding="utf-8"))
    own = {"params": "../params/quick.yaml", "ops": "../kernels/relu2.py" if name == "explorer" else None}
    defaults = notebook["metadata"]["opbench"]["defaults"]  # what a run starts from

    def pointed(match: re.Match[str]) -> str:
        value = defaults[match[1]] = own[match[1]]
        return f"{match[1]} = {json.dumps(value) if value else None}"

    for cell in notebook["cells"]:
        if "parameters" in cell["metadata"].get("tags", []):
            cell["source"] = [
                re.sub(r'^(params|ops) = ("\w+"|None)', pointed, line) for line in cell["source"]
            ]
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
