"""The `KernelCode` of one specialisation of a Triton kernel."""

import base64
import contextlib
import functools
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton

from opbench import architectures
from opbench._compat import triton_internals as internals
from opbench.jit import triton_errors
from opbench.jit.cache import cached
from opbench.jit.emulator import session
from opbench.jit.emulator.triton_compile import (
    cache_key,
    interpreted_functions_compiled,
    libraries_of,
    lowered,
)
from opbench.jit.errors import BuildError, CompileError
from opbench.jit.inputs import Inputs
from opbench.jit.machine_code import MachineCode, SourceFiles, SourceLine

_TRITON = Path(triton.__file__).parent
# Triton derives these options from the target.
_OF_TARGET = ("arch", "target", "supported_fp8_dtypes", "deprecated_fp8_dot_operand_dtypes")
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_LOCATION = re.compile(r"^(\s*\.loc\s+)(\d+) \d+ \d+(\s*//.*)", re.MULTILINE)
_USES_SHARED_MEMORY = re.compile(
    r"= ttg\.(local_alloc|convert_layout) .*(?:memdesc|tensor)<((?:\d+x)+)\D*(\d+).* loc\((#loc\d*)\)$", re.M
)


class TritonCode:
    """`options` are those of the launch. `driver_for` gives Triton's driver for an architecture."""

    def __init__(
        self, source: Any, options: dict[str, Any], driver_for: Callable[[architectures.Architecture], Any]
    ) -> None:
        self.name: str = source.fn.__name__
        self._source, self._driver_for, self._launched_on = source, driver_for, options["target"].arch
        self._options = {name: value for name, value in options.items() if name not in _OF_TARGET}
        self._compiled: dict[int, dict[str, Any]] = {}
        self._files = SourceFiles([source.fn.fn.__code__.co_filename])

    def ptx(self, capability: int) -> str:
        return self._facts(capability)["ptx"]

    def machine_code(self, capability: int) -> MachineCode:
        facts = self._facts(capability)
        if facts["rejected"]:
            raise CompileError(facts["rejected"])
        lines = (self.source_line(*place) for place in facts["largest_shared"])
        return MachineCode(
            base64.b64decode(facts["cubin"]),
            facts["ptx"],
            facts["name"],
            threads=32 * facts["num_warps"],
            dynamic_shared_bytes=facts["shared"],
            shared_line=next((line.label for line in lines if line), ""),
            tensor_memory_columns=facts["tmem_size"] or 0,
        )

    def source_line(self, file: str, line: int) -> SourceLine | None:
        if not (self._compiled or self._files.line(file, line)):
            with contextlib.suppress(CompileError):
                self._facts(self._launched_on)  # which lists the other files
        return self._files.line(file, line)

    def _facts(self, capability: int) -> dict[str, Any]:
        if capability not in self._compiled:
            # A kernel may ask the driver for its target.
            driver = self._driver_for(architectures.KNOWN[f"sm_{capability}"])
            with session.lock, driver.activated(), interpreted_functions_compiled(self._source.fn):
                backend = internals.compiler.make_backend(driver.get_current_target())
                with self._errors_located():
                    options = backend.parse_options(dict(self._options))
                key = [*cache_key(self._source, options), _assembler_version(backend), _revision()]
                path = cached(self.name, key, ".json", functools.partial(self._build, backend, options)).path
            self._compiled[capability] = json.loads(path.read_text())
            self._files.add(self._compiled[capability]["files"])
        return self._compiled[capability]

    def _build(self, backend: Any, options: Any, output: Path) -> Inputs:
        metadata: dict[str, Any] = {}
        with (
            self._errors_located(),
            lowered(self._source, backend, options, metadata, "ttgir") as (code, stages),
        ):
            ttgir = str(code)
            ptx = _located_in_callers(stages["ptx"](stages["llir"](code, metadata), metadata))
        cubin, rejected = b"", ""
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # where Triton prints PTX that is rejected
                cubin = stages["cubin"](ptx, metadata)
        except internals.PTXASError as error:
            rejected = str(error)
            if "for option 'gpu-name'" in rejected:
                raise BuildError(f"Triton's ptxas does not know sm_{backend.target.arch}") from error
        files = {path for path in re.findall(r'"([^"]+)":\d+:\d+', ttgir) if not _is_of_triton(path)}
        facts = {name: metadata.get(name) for name in ("name", "num_warps", "shared", "tmem_size")}
        facts |= {"ptx": ptx, "cubin": base64.b64encode(cubin).decode(), "rejected": rejected}
        output.write_text(
            json.dumps(facts | {"files": sorted(files), "largest_shared": _largest_shared(ttgir)})
        )
        return libraries_of(options)

    @contextlib.contextmanager
    def _errors_located(self) -> Iterator[None]:
        """Turn what Triton's compiler raises into a CompileError, at the user's line that led to it."""
        try:
            yield
        except (OSError, MemoryError):
            raise
        except Exception as error:
            errors = triton_errors.unwrapped(error)
            what = str(errors[0].error_message or errors[0].__cause__ or "") if errors else str(error)
            what = re.sub(r"""^\w+\((['"])(.*)\1\)$""", r"\2", what)  # Triton gives the repr of an exception
            what = what or type(errors[0] if errors else error).__name__
            places = [place for place in map(triton_errors.place_of, errors) if place]
            _, file, line = next(
                (place for place in places if not _is_of_triton(place.file)),
                triton_errors.place_in(self._source.fn),
            )
            self._files.add([file])
            raise CompileError(f"{file}({line}): error: {what}") from error


def _assembler_version(backend: Any) -> str:
    try:
        return backend.hash()
    except RuntimeError as error:
        raise BuildError(f"Triton cannot compile for sm_{backend.target.arch}: {error}") from error


@functools.cache
def _revision() -> str:
    return Path(__file__).read_text()


def _is_of_triton(path: str) -> bool:
    return Path(path).is_relative_to(_TRITON)


def _located_in_callers(ptx: str) -> str:
    """The PTX with each line of Triton's library replaced by the user's line that calls it.

    The callers are only in comments, which do not reach the machine code's line information.
    """
    own = {Path(path).name: index for index, path in _FILE.findall(ptx) if not _is_of_triton(path)}

    def relocated(location: re.Match[str]) -> str:
        directive, index, comment = location.groups()
        for name, line, column in re.findall(r"@\[ (.+?):(\d+):(\d+)", comment):
            if name in own and index not in own.values():
                return f"{directive}{own[name]} {line} {column}{comment}"
        return location[0]

    return _LOCATION.sub(relocated, ptx)


def _largest_shared(ttgir: str) -> list[tuple[str, int]]:
    """The file and line of the largest buffer in shared memory, and then those of its callers.

    A change of layout goes through shared memory too, but in pieces, so it counts only if there is no buffer.
    """
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)", ttgir, re.MULTILINE))
    sized = [
        (kind == "local_alloc", math.prod(map(int, shape.split("x")[:-1])) * int(bits), alias)
        for kind, shape, bits, alias in _USES_SHARED_MEMORY.findall(ttgir)
    ]
    place = max(sized, key=lambda each: each[:2])[2] if sized else ""
    while re.search(r"#loc\d*", place):
        place = re.sub(r"#loc\d*", lambda alias: aliases.get(alias[0], ""), place)
    return [(file, int(line)) for file, line in re.findall(r'"([^"]+)":(\d+):\d+', place)]
