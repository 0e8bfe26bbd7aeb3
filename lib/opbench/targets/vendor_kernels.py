"""`opbench.vendor_status`: which of vLLM's kernels, and of those that a user adds, can run here.

Every look-up happens in a worker, since a broken install can take its process with it.
"""

import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbench.dispatch.runners import NotInstalled
from opbench.errors import UsageError, describe_error, shorten
from opbench.process.workers import WorkerDied, run_in_worker, set_phase

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["kernel", "purpose", "hardware", "found", "available", "reason"]
TIMEOUT = 120.0  # seconds, for one import or probe
_IMPORTING = "importing vllm"

Finding = tuple[str, str]  # where it is, and why it cannot run; either may be ""


@dataclass(frozen=True)
class VendorKernel:
    name: str
    purpose: str
    hardware: str
    probe: Callable[[], Any] | None = None


_added: dict[str, VendorKernel] = {}


def add_vendor_kernel(
    name: str, purpose: str, hardware: str, probe: Callable[[], bool | str] | None = None
) -> None:
    """Add a row to `vendor_status`, or replace the row of this name.

    `probe()` returns True if the kernel can run here, and else False or the reason. It may raise or crash.
    Without one, `name` is looked up in `vllm._custom_ops` and `torch.ops._C`.
    """
    for what, text in (("name", name), ("purpose", purpose), ("hardware", hardware)):
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"the {what} of a vendor kernel must be text, not {text!r}")
    if probe is not None and not callable(probe):
        raise UsageError(f"the probe of {name} must be a function of no arguments, not {probe!r}")
    _added[name] = VendorKernel(name, purpose, hardware, probe)


def vendor_status(*files: str | os.PathLike[str]) -> "pd.DataFrame":
    """A row for each kernel: its `purpose` and `hardware`, where it was `found`, `available` and `reason`.

    `files` are .py files that call `add_vendor_kernel`. They run in a worker, and count for this call alone.
    """
    import pandas as pd

    paths, added = [_existing(file) for file in files], list(_added.values())
    try:
        listed = list(run_in_worker(_list, added, paths, timeout=TIMEOUT))
    except WorkerDied as death:
        raise UsageError(f"cannot load {death.phase or 'the probes'}: {death.reason}") from None
    found: dict[str, Finding] = {}
    while remaining := [name for name, *_ in listed if name not in found]:
        try:
            for name, finding in run_in_worker(_look_up, added, paths, remaining, timeout=TIMEOUT):
                found[name] = finding
        except WorkerDied as death:
            if death.phase == _IMPORTING:
                lost, doing = [name for name, *_, in_vllm in listed if in_vllm], _IMPORTING
            else:
                lost, doing = [name for name in remaining if name not in found][:1], "probing"
            found = dict.fromkeys(lost, ("", f"while {doing}: {_last_words(death)}")) | found
    rows = [(name, *about, found[name][0], not found[name][1], found[name][1]) for name, *about, _ in listed]
    return pd.DataFrame(rows, columns=COLUMNS)


def _existing(file: str | os.PathLike[str]) -> Path:
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"no such file: {path}")
    return path


def _last_words(death: WorkerDied) -> str:
    """Why the worker died, on one short line, since every kernel's row repeats it."""
    return shorten(" ".join(death.reason.split()), 300)


def _kernels(added: Sequence[VendorKernel], paths: Sequence[Path]) -> dict[str, VendorKernel]:
    from opbench.ops.quantised.vllm_kernels import KERNELS

    _added.update({kernel.name: kernel for kernel in added})  # a worker that was not forked starts with none
    for path in paths:
        set_phase(path.name)
        sys.path.insert(0, str(path.parent))  # as for a script: the file may import its neighbours
        try:
            runpy.run_path(str(path))
        except Exception as error:
            raise UsageError(f"cannot load {path}: {describe_error(error)}") from None
    return {name: VendorKernel(name, each.purpose, each.hardware) for name, each in KERNELS.items()} | _added


def _list(added: Sequence[VendorKernel], paths: Sequence[Path]) -> Iterator[tuple[str, str, str, bool]]:
    for kernel in _kernels(added, paths).values():
        yield kernel.name, kernel.purpose, kernel.hardware, kernel.probe is None


def _look_up(
    added: Sequence[VendorKernel], paths: Sequence[Path], names: Sequence[str]
) -> Iterator[tuple[str, Finding]]:
    kernels, broken = _kernels(added, paths), None
    for name in names:
        probe = kernels[name].probe
        if probe is None and broken is None:
            set_phase(_IMPORTING)
            broken = _import_failure()
        set_phase("probing")
        try:
            finding = ("", _answer(probe)) if probe else ("", broken) if broken else _in_vllm(name)
        except BaseException as error:
            finding = "", f"the probe raises {describe_error(error)}"
        yield name, finding


def _import_failure() -> str:
    from opbench.ops.quantised import vllm_install

    try:
        vllm_install.wrappers()
    except NotInstalled as error:
        return str(error)
    except BaseException as error:  # SystemExit too
        return f"importing vllm raises {describe_error(error)}"
    return ""


def _answer(probe: Callable[[], Any]) -> str:
    answer = probe()
    if isinstance(answer, str) and answer:
        return shorten(answer)
    return "" if answer else f"its probe returns {answer!r}"


def _in_vllm(name: str) -> Finding:
    from opbench.ops.quantised import vllm_install

    where, reason = vllm_install.look_up(name)
    return where, reason or ""
