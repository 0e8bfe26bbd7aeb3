"""Point an error at the user's own line, in a file or in a notebook's cell."""

import linecache
import re
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from opbench._compat import triton_loaded
from opbench.errors import describe_error, shorten
from opbench.jit import BuildError, KernelFault, triton_errors
from opbench.jit.origin import cell_names
from opbench.process import worker_main
from opbench.targets.checkout import is_installed

_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<frozen", "<string>")


def is_compile_error(error: BaseException | None) -> bool:
    return isinstance(error, BuildError) or _is_from_triton(error)


def _is_from_triton(error: BaseException | None) -> bool:
    return triton_loaded.is_instance(error, "CompilationError")


def describe_located(error: BaseException) -> str:
    """The error, and the innermost line of the user's code that led to it."""
    if isinstance(error, (BuildError, KernelFault)):  # these name their lines
        return describe_error(error)
    if _is_from_triton(error):
        return _describe_compilation(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not _is_library(f.filename)]
    if not frames or not frames[-1].lineno:
        return describe_error(error)
    return f"{describe_error(error)}\n{_quote(frames[-1].filename, frames[-1].lineno)}".rstrip()


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or is_installed(file)


def line_of(error: BaseException) -> str:
    """ "file.py:12" for the place that `describe_located` names, or "" if it names none."""
    text = describe_located(error)
    places = re.findall(r"([\w.+-]+\.(?:py|cuh?|cpp|cc|h|hpp))(?::|, line |\()(\d+)", text)
    is_own_message = isinstance(error, (BuildError, KernelFault))  # whose first line is the place at fault
    return ":".join(places[0 if is_own_message else -1]) if places else ""


def line_in_stack(dump: str) -> str:
    """ "file.py:12" for the innermost line of the user's code in a worker's stack, or "" if it has none."""
    for file, number in re.findall(r'File "(.*)", line (\d+) in ', dump):
        if file == worker_main.__file__:  # a fork has its parent's frames beyond
            break
        if not _is_library(file):
            return f"{Path(file).name}:{number}"
    return ""


def _quote(file: str, number: int, message: str = "") -> str:
    code = linecache.getline(file, number).strip()
    return f"{Path(file).name}, line {number}:{message and ' '}{message}\n    {code}"


def _describe_compilation(error: Any) -> str:
    error = triton_errors.unwrapped(error)[0]
    cause, place = error.__cause__, triton_errors.place_of(error)
    if place is None:
        return describe_error(error) + (f"\n{describe_error(cause)}" if cause else "")
    quoted = _quote(place.file, place.line, error.error_message or (describe_error(cause) if cause else ""))
    return shorten(f"CompilationError: {place.function} did not compile:\n{quoted}")


def with_cell_names(row: dict[str, Any]) -> dict[str, Any]:
    """`row`, whose texts call a cell "Cell In[3]" and not by its temporary file. Not for a worker."""
    texts = ("reason", "line", "symptom", "also")
    return row | {name: named_cells(row[name]) for name in texts if row.get(name)}


def named_cells(text: str) -> str:
    """`text`, with "Cell In[3]" in place of each cell's temporary file."""
    for file, name in cell_names().items() if text else ():
        if (base := Path(file).name) in text:
            pattern = rf'(?:File "{re.escape(file)}"|(?<!\w){re.escape(base)})'
            text = re.sub(pattern, name, re.sub(rf"{pattern}:(\d+)", rf"{name}, line \1", text))
    return text
