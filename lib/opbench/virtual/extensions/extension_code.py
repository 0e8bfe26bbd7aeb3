"""The `KernelCode` of an extension's kernel. The extension itself is built for the virtual GPU alone."""

import contextlib
import functools
import re
import sysconfig
from pathlib import Path

from opbench import architectures
from opbench.jit.cache import cached
from opbench.jit.errors import BuildError, CompileError
from opbench.jit.machine_code import MachineCode, SourceFiles, SourceLine, line_of_string
from opbench.jit.origin import Origin
from opbench.progress import heartbeat
from opbench.virtual.extensions import symbols, toolchain, units
from opbench.virtual.extensions.building import Extension, run_reporting
from opbench.virtual.extensions.units import Source

_TESTS_ARCHITECTURE = re.compile(r"__CUDA_ARCH|\bNV_(IF_\w*|DISPATCH_)TARGET\b")


def _is_program(path: str) -> bool:
    with Path(path).open("rb") as file:
        return file.read(4) == b"\x7fELF"


class ExtensionCode:
    """`ptx` is that of the source file which holds the kernel, as it was built for the virtual GPU."""

    def __init__(self, symbol: str, ptx: str, extension: Extension, origins: dict[Source, Origin]) -> None:
        self.name, self._symbol, self._built = symbols.signature(symbol)[0], symbol, ptx
        self._extension, self._origins = extension, origins
        self._compiled_anew: dict[int, str] = {}

    def ptx(self, capability: int) -> str:
        """That of the virtual GPU with another target, unless the user's code tests the architecture."""
        if capability == architectures.emulated().capability and not self._target(capability).endswith("a"):
            return self._built
        if capability in self._compiled_anew or self._tests_architecture:
            return self._compile_anew(capability)
        return re.sub(r"(?m)^\.target sm_\w+", f".target sm_{self._target(capability)}", self._built)

    def machine_code(self, capability: int) -> MachineCode:
        if f"sm_{capability}" not in toolchain.targets():
            raise BuildError(f"this nvcc makes no machine code for sm_{capability}")
        try:
            return self._assemble(self.ptx(capability), capability)
        except CompileError as error:
            # CUDA's headers choose instructions by architecture, such as those that convert to fp8.
            if capability in self._compiled_anew or ".target" not in str(error):
                raise
        return self._assemble(self._compile_anew(capability), capability)

    def source_line(self, file: str, line: int) -> SourceLine | None:
        source, _ = self._unit
        if not (source.is_inline and Path(file).name == units.INLINE_NAME):
            return self._files.line(file, line)
        lines = source.text.split("\n")
        return (
            line_of_string(lines[line - 1], self._origins.get(source), line)
            if 0 < line <= len(lines)
            else None
        )

    @functools.cached_property
    def _files(self) -> SourceFiles:
        return SourceFiles(self._unit[1])

    @functools.cached_property
    def _unit(self) -> tuple[Source, list[str]]:
        """The source that holds the kernel, and the files of the user's that the compiler read for it."""
        command = self._extension.cuda_command(architectures.emulated().capability)
        archives = {
            each: units.compile_unit(each, command) for each in self._extension.sources if each.is_cuda
        }
        entry = f".entry {self._symbol}(".encode()
        source = next((each for each in archives if entry in units.output(archives[each])), None)
        if source is None:
            raise BuildError(f"{self.name} is in none of the sources of {self._extension.name}")
        libraries = [*toolchain.find_nvcc().folders, toolchain.INCLUDE, toolchain.TORCH]
        libraries += map(Path, (sysconfig.get_path("include"), "/usr/include", "/usr/lib"))
        read = [path for path in archives[source].read if not _is_program(path)]
        return source, [path for path in read if not any(map(Path(path).resolve().is_relative_to, libraries))]

    @functools.cached_property
    def _tests_architecture(self) -> bool:
        source, own_files = self._unit
        texts = [source.text]
        for path in own_files:
            with contextlib.suppress(OSError):
                texts.append(Path(path).read_text(errors="replace"))
        return any(map(_TESTS_ARCHITECTURE.search, texts))

    def _target(self, capability: int) -> str:
        """Such as "90", or "90a" if the extension's flags name that."""
        is_specific = any(f"_{capability}a" in flag for flag in self._extension.cuda_flags)
        return f"{capability}{'a' * is_specific}"

    def _compile_anew(self, capability: int) -> str:
        if capability not in self._compiled_anew:
            command = [*self._extension.cuda_command(self._target(capability)), "-ptx"]
            title = f"compiling the CUDA extension {self._extension.name} for sm_{capability}"
            [archive] = run_reporting(title, lambda each: units.compile_unit(each, command), [self._unit[0]])
            self._compiled_anew[capability] = units.output(archive).decode(errors="replace")
        return self._compiled_anew[capability]

    def _assemble(self, ptx: str, capability: int) -> MachineCode:
        wanted = symbols.demangled(self._symbol)  # an anonymous namespace is mangled anew by each compile
        entries = re.findall(r"\.entry ([\w$]+)", ptx)
        symbol = next((entry for entry in entries if symbols.demangled(entry) == wanted), None)
        if symbol is None:
            raise CompileError(f"error: the source does not define it for sm_{capability}")
        command = self._extension.cuda_command(self._target(capability), assemble=True)
        command += ["-cubin", f"-Xptxas=--entry={symbol}", "kernel.ptx"]

        def build(output: Path) -> None:
            heartbeat()
            output.with_name("kernel.ptx").write_text(ptx)
            toolchain.run([*command, "-o", output.name], output.parent)

        path = cached(self.name, [ptx, *command, toolchain.find_nvcc().version], ".cubin", build).path
        return MachineCode(path.read_bytes(), ptx, symbol)
