"""The notebooks and params files that come with opbench."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
OPTIONAL_NOTEBOOKS = ("dispatch", "history", "quantisation")  # a params file may list these by name


def folder(name: str) -> Path:
    """The folder "notebooks" or "params": inside the installed package, or at the root of a checkout."""
    installed = PACKAGE / "bundled" / name
    return installed if installed.is_dir() else PACKAGE.parents[1] / name


def notebook(name: str) -> Path:
    return folder("notebooks") / f"{name}.ipynb"
