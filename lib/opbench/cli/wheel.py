"""Pack the running opbench as a wheel. It needs neither the clone that it came from nor a network."""

import base64
import hashlib
import io
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from opbench import __version__
from opbench.errors import UsageError
from opbench.params import bundled

_WHEEL = b"Wheel-Version: 1.0\nGenerator: opbench\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_ENTRY_POINTS = b"[console_scripts]\nopbench = opbench.cli:main\n"
_FIELDS = ("Requires-Python", "Requires-Dist", "Provides-Extra")


def pack() -> tuple[str, bytes]:
    """The wheel's file name and contents. Its version ends in a digest, so that pip tells copies apart."""
    files = _files(bundled.PACKAGE, "opbench", "**/*")
    files |= _files(bundled.folder("notebooks"), "opbench/bundled/notebooks", "*.ipynb")
    files |= _files(bundled.folder("params"), "opbench/bundled/params", "**/*")
    fields = "".join(f"{name}: {value}\n" for name, value in _requirements())
    # The letter keeps a digest of digits from being read as a number.
    version = f"{__version__}+h{hashlib.sha256((_record(files) + fields).encode()).hexdigest()[:10]}"
    info = f"opbench-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: opbench\nVersion: {version}\n{fields}".encode()
    files |= {f"{info}/WHEEL": _WHEEL, f"{info}/entry_points.txt": _ENTRY_POINTS}
    files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with a fixed date
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"opbench-{version}-py3-none-any.whl", buffer.getvalue()


def _files(folder: Path, place: str, pattern: str) -> dict[str, bytes]:
    paths = {path.relative_to(folder): path for path in sorted(folder.glob(pattern)) if path.is_file()}
    return {
        f"{place}/{name.as_posix()}": path.read_bytes()
        for name, path in paths.items()
        if not any(part == "__pycache__" or part.startswith(".") for part in name.parts)
    }


def _record(files: dict[str, bytes]) -> str:
    def digest(data: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

    return "".join(f"{name},sha256={digest(data)},{len(data)}\n" for name, data in sorted(files.items()))


def _requirements() -> list[tuple[str, str]]:
    """The metadata that pip resolves by: the installed copy's, or in a checkout that of pyproject.toml."""
    for installed in metadata.distributions(name="opbench", path=[str(bundled.PACKAGE.parent)]):
        return [(name, value) for name in _FIELDS for value in installed.metadata.get_all(name) or []]
    try:
        project = tomllib.loads((bundled.PACKAGE.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    except (OSError, ValueError, KeyError):
        raise UsageError("this opbench has no package metadata; give its source with --requirement") from None
    fields = [("Requires-Python", project["requires-python"])]
    fields += [("Requires-Dist", line) for line in project["dependencies"]]
    for extra, lines in project["optional-dependencies"].items():
        fields.append(("Provides-Extra", extra))
        for wanted, _, marker in (line.partition(";") for line in lines):
            condition = f"({marker.strip()}) and " if marker else ""
            fields.append(("Requires-Dist", f"{wanted}; {condition}extra == '{extra}'"))
    return fields
