"""Build an extension's shared library: compile its sources side by side, and link the stand-in runtime."""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from opbench import architectures, progress
from opbench.jit import host_compiler, listings
from opbench.jit.cache import Build, cached
from opbench.jit.errors import CompileError, Unsupported
from opbench.jit.inputs import Inputs, digest
from opbench.jit.origin import Origin
from opbench.sources import note
from opbench.virtual.extensions import symbols, toolchain, units
from opbench.virtual.extensions.units import Source

_RUNTIME = Path(__file__).parent / "runtime"
_QUIET_SECONDS, _REPORT_SECONDS = 3, 15
_LIBRARIES = r"(?:cublas|cudnn|cusparse|cusolver|curand|cufft|nccl)"
_LACKS_LIBRARY = re.compile(
    rf"error: ({_LIBRARIES}\w*\.h|ATen/cuda/CUDAConfig\.h): No such file"
    rf"|error: (?:identifier )?['\"]({_LIBRARIES}\w+)['\"] "
    r"(?:is undefined|was not declared|does not name|has not)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Extension:
    name: str
    sources: tuple[Source, ...]
    host_flags: tuple[str, ...] = ()
    cuda_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    def host_command(self) -> list[str]:
        return toolchain.host_command([f"-DTORCH_EXTENSION_NAME={self.name}", *self.host_flags])

    def cuda_command(self, capability: int | str, assemble: bool = False) -> list[str]:
        flags = [f"-DTORCH_EXTENSION_NAME={self.name}", *self.cuda_flags]
        return toolchain.cuda_command(flags, capability, assemble)


def build(extension: Extension, origins: dict[Source, Origin]) -> Path:
    """The path of its library. Raises BuildError, or Unsupported if it lacks nvcc or a library's headers."""
    capability = architectures.emulated().capability
    for_cuda, for_host = extension.cuda_command(capability), extension.host_command()
    slowest_first = sorted(extension.sources, key=lambda source: not source.is_cuda)
    commands = {source: for_cuda if source.is_cuda else for_host for source in slowest_first}
    for path in sorted(_RUNTIME.glob("*.cpp")):
        commands[Source.read(path)] = toolchain.host_command(["-fvisibility=hidden"])

    def compile_one(source: Source) -> Build:
        try:
            return units.compile_unit(source, commands[source])
        except CompileError as error:
            if lacking := _LACKS_LIBRARY.search(str(error)):
                raise Unsupported(lacking[1] or lacking[2]) from error
            message = origins[source].translate(str(error)) if source in origins else error
            raise CompileError(f"{extension.name} did not compile for sm_{capability}:\n{message}") from None

    archives = run_reporting(f"building the CUDA extension {extension.name}", compile_one, list(commands))
    note(path for archive in archives for path in archive.read)  # again, in the thread of the backend
    return _link(extension, archives)


def run_reporting(
    title: str, compile_one: Callable[[Source], Build], sources: Sequence[Source]
) -> list[Build]:
    """Compile in threads, while this one says how far they are."""
    start, next_report = time.monotonic(), _QUIET_SECONDS
    pool = futures.ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))))
    try:
        jobs = [pool.submit(compile_one, source) for source in sources]
        while futures.wait(jobs, timeout=0.5).not_done:
            if any(job.done() and not job.cancelled() and job.exception() for job in jobs):
                pool.shutdown(wait=False, cancel_futures=True)
                if not any(job.running() for job in jobs):
                    break
            status = ""
            if (seconds := time.monotonic() - start) >= next_report:
                left = [source.path.name for source, job in zip(sources, jobs, strict=True) if job.running()]
                status = f"{title}: {seconds:.0f} s so far, compiling {', '.join(left)}"
                next_report += _REPORT_SECONDS
            progress.heartbeat(status)
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _link(extension: Extension, archives: Sequence[Build]) -> Path:
    compiler, flags = host_compiler.find_compiler(), toolchain.link_flags(extension.link_flags)

    def link(library: Path) -> Inputs:
        folder = library.parent
        objects = [units.extract_object(archive, folder) for archive in archives]
        stubs = folder / "stubs.cpp"
        stubs.write_text(symbols.refusing_stubs(objects))
        command = [*compiler, *map(str, (*objects, stubs)), *flags]
        return host_compiler.link(extension.name, command, library, folder)

    names = [archive.path.name for archive in archives]
    key = [*names, digest(symbols.__file__), *compiler, *flags, *listings.search_variables()]
    return cached(extension.name, key, ".so", link).path
