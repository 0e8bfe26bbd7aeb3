"""Read a cubin with NVIDIA's cuobjdump and nvdisasm, which come with Triton."""

import hashlib
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from opbench.jit import cuda_headers
from opbench.jit.cache import cached
from opbench.jit.errors import BuildError

_ELF_HEADER = struct.Struct("<40xQ10xHHH")  # the sections' offset, size and count, and which has their names
_SECTION_HEADER = struct.Struct("<I20xQQ")  # its name, offset and size


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int  # static. From sm_90 on it may include what the driver reserves


def usage(cubin: bytes, symbol: str) -> Usage:
    listing = _run("cuobjdump", ["--dump-resource-usage"], cubin)
    if not (found := re.search(rf"Function {re.escape(symbol)}:\s+(.*)", listing)):
        raise BuildError(f"cuobjdump finds no function {symbol}")
    counts = dict(re.findall(r"(\w+):(\d+)", found[1]))  # with recursion the stack is UNKNOWN
    return Usage(*(int(counts.get(name, 0)) for name in ("REG", "STACK", "SHARED")))


def disassemble(cubin: bytes) -> str:
    """The instructions, with their encodings and source lines. Cached."""
    options = ["--print-code", "--print-line-info-inline", "--print-instruction-encoding"]

    def build(output: Path) -> None:
        output.write_text(_run("nvdisasm", options, cubin))

    return cached("nvdisasm", [hashlib.sha256(cubin).hexdigest(), *options], ".sass", build).path.read_text()


def sections(cubin: bytes) -> dict[str, bytes]:
    """The content of each ELF section, by name."""
    start, step, count, of_names = _ELF_HEADER.unpack_from(cubin)
    headers = [_SECTION_HEADER.unpack_from(cubin, start + index * step) for index in range(count)]
    names = headers[of_names][1]
    return {
        cubin[names + name : cubin.index(0, names + name)].decode(): cubin[offset : offset + size]
        for name, offset, size in headers
    }


def _run(tool: str, options: list[str], cubin: bytes) -> str:
    """The output of the first copy of a tool that reads the cubin. One that is older than it may not."""
    problem = "it was not found"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        for path in _copies(tool):
            done = subprocess.run(
                [path, *options, file.name], capture_output=True, text=True, errors="replace"
            )
            if not done.returncode:
                return done.stdout
            problem = f"{path} says: {done.stderr.strip()}"
    raise BuildError(f"cannot read machine code with {tool} ({problem}); install nvidia-cuda-{tool}")


def _copies(tool: str) -> list[str]:
    triton = importlib.util.find_spec("triton")
    roots = [Path(triton.origin).parent / "backends/nvidia"] if triton and triton.origin else []
    roots += [root for each in cuda_headers.installations() for root in each]
    paths = [os.environ.get(f"TRITON_{tool.upper()}_PATH"), *(root / "bin" / tool for root in roots), tool]
    return list(dict.fromkeys(found for path in paths if path and (found := shutil.which(str(path)))))
