"""Whose a file is: the user's, an installed package's, torch's, opbench's or the system's."""

import enum
import functools
import os
import re
import sys
from importlib import metadata
from pathlib import Path

from opbench.sources.source import PACKAGE, Source

OPBENCH = Path(__file__).resolve().parents[1]
# Python's own path, without the script's folder and before any user's code adds to it.
SEARCH_PATH = [str(Path(entry).absolute()) for entry in sys.path[0 if sys.flags.safe_path else 1 :]]

_SITES = ("site-packages", "dist-packages")
_IN_A_SITE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_TORCH = ("torch", "functorch", "torchgen")
# Importing Liger or transformers brings many of these, and no two environments have the same versions of all.
_UTILITIES = re.compile(
    r"(anyio|certifi|charset_normalizer|click|filelock|fsspec|h11|hf_xet|httpcore\d*|httpx\d*|huggingface_hub|idna"
    r"|markupsafe|packaging|PIL|psutil|pydantic(_core)?|pygments|regex|requests|rich|safetensors|setuptools|six"
    r"|tokenizers|tqdm|truststore|typing_extensions|urllib3|yaml)(\.py)?"
)
_SYSTEM = (
    "<frozen ",
    f"{Path(os.__file__).parent}/",
    *(
        f"{Path(prefix, name)}/"
        for prefix in ("/", "/usr", "/usr/local", sys.base_prefix)
        for name in ("include", "lib", "lib64")
    ),
)
_TOOLCHAIN = re.compile(
    r"/(lib(exec)?/(gcc|clang)|include/c\+\+|sysroot|targets/\w+-linux|local/cuda[-.\d]*)/"
    r"|/(bin|ccache)/[^/.]+[.\d]*$"  # a program
)


class Place(enum.Enum):
    LOCAL = enum.auto()  # the user's: a checkout, an editable install, a notebook's cell
    INSTALLED = enum.auto()
    BUILT_IN = enum.auto()  # opbench's ops and their headers
    OPBENCH = enum.auto()  # the rest of it
    TORCH = enum.auto()
    UTILITY = enum.auto()  # an installed package that is known to hold no kernel
    SYSTEM = enum.auto()  # the standard library, and the compilers with their headers


COUNTED = (Place.LOCAL, Place.INSTALLED, Place.BUILT_IN)


@functools.cache
def place_of(file: str) -> Place:
    """Works on text, since one build may name thousands of headers."""
    if "/opbench/" in file and (path := Path(file).resolve()).is_relative_to(OPBENCH):
        own = path.relative_to(OPBENCH).as_posix()
        is_built_in = (
            own.startswith(("ops/", "jit/include/")) and own != "ops/__init__.py"
        )  # it names them all
        return Place.BUILT_IN if is_built_in else Place.OPBENCH
    if installed := _IN_A_SITE.match(file):
        if _UTILITIES.fullmatch(installed[1]):
            return Place.UTILITY
        return Place.TORCH if installed[1] in _TORCH else Place.INSTALLED
    if file.startswith(_SYSTEM) or _TOOLCHAIN.search(file):
        return Place.SYSTEM
    torch = getattr(sys.modules.get("torch"), "__file__", None)  # which may be a checkout
    return Place.TORCH if torch and file.startswith(f"{Path(torch).parent}/") else Place.LOCAL


def is_in_a_cache(file: str) -> bool:
    """By the name of a folder above it, or by a variable such as TRITON_CACHE_DIR."""
    chosen = (value.rstrip("/") for name, value in os.environ.items() if "CACHE" in name)
    return "cache/" in file or any(folder and file.startswith(f"{folder}/") for folder in chosen)


def _site_of(path: Path) -> Path | None:
    return next((folder for folder in path.parents if folder.name in _SITES), None)


def root_of(path: Path, module: str) -> Path:
    """The folder from which importing `module` leads to `path`."""
    depth = module.count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)]


def unless_on_path(folder: Path) -> str:
    return "" if str(folder) in SEARCH_PATH else str(folder)


def package_of(path: Path, module: str = "") -> Source | None:
    """The distribution that installed this file, in site-packages or by `pip install --target`."""
    site = _site_of(path) or (root_of(path, module) if module else None)
    if site is None or site == path:
        return None
    relative = path.relative_to(site)
    owners = _owners(site, relative.parts[0])
    if len(owners) > 1:  # a namespace package
        owners = [info for info in owners if f"\n{relative.as_posix()}," in _listing(info)]
    return _described(owners[0]) if owners else None


@functools.cache
def _owners(site: Path, top: str) -> list[Path]:
    """The metadata folders of the distributions that have files in `site / top`."""
    infos = sorted(site.glob("*.dist-info"))
    # Beside a checkout, an egg-info's version may change with every commit.
    infos += sorted(site.glob("*.egg-info")) if site.name in _SITES else []
    name = top.partition(".")[0]
    listing = [info for info in infos if f"\n{top}/" in _listing(info) or f"\n{top}," in _listing(info)]
    return listing or [
        info
        for info in infos
        if name in _text(info / "top_level.txt").split()
        or info.stem.partition("-")[0].lower() == name.lower()
    ]


@functools.cache
def _listing(info: Path) -> str:
    return "\n" + _text(info / "RECORD")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


@functools.cache
def _described(info: Path) -> Source | None:
    fields = metadata.PathDistribution(info).metadata
    if not fields or "Name" not in fields or "Version" not in fields:
        return None
    return Source(PACKAGE, fields["Name"], fields["Version"], folder=unless_on_path(info.parent))
