"""Where each backend is checked when there is no card: on the CPU, on the virtual GPU, or on both.

A backend that declares its devices goes there. One that shows no sign of GPU code stays on the CPU. The rest
are called once on each, in workers and only up to their first kernel launch.
"""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opbench.dispatch import Backend, OpsProxy
from opbench.dispatch.devices import virtual_operations
from opbench.harness.cases import VIRTUAL, Case, expand_variants
from opbench.harness.errors import UsageError, describe_error, shorten
from opbench.harness.examples import Examples
from opbench.harness.gpu_code import Sign
from opbench.harness.targets import Target
from opbench.harness.tensors import tensors_in
from opbench.harness.workers import WorkerDied, run_in_worker
from opbench.jit.emulator import session
from opbench.virtual import activation
from opbench.virtual.card import unsupported_in


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]  # "cpu", "virtual" or both
    note: str = ""  # why GPU code is emulated on CPU tensors after all


@dataclass(frozen=True)
class _Call:
    """What one call of a backend showed."""

    launches: bool = False  # a Triton or CUDA kernel, or on the CPU anything of the virtual GPU's
    error: str = ""  # the backend's own
    obstacle: str = ""  # what kept it from being called, or from running here at all
    was_moved: bool = False  # the factory ignores `device`


def placements(target: Target, device: Any, timeout: float) -> dict[str, Placement]:
    """For each backend, under the `device` option as the user gave it."""
    chosen = target.select_device(device)
    if chosen == VIRTUAL:
        return dict.fromkeys(target.backends, _on_virtual())
    if not target.is_split(device):
        return dict.fromkeys(target.backends, Placement((chosen,)))
    if not target.placements:
        target.placements.update(_place(target, timeout))
    return target.placements


def _on_virtual() -> Placement:
    if why := activation.why_unavailable():
        return Placement(("cpu",), f"the virtual GPU cannot be built: {why}")
    return Placement((VIRTUAL,))


def _place(target: Target, timeout: float) -> dict[str, Placement]:
    on_gpu = [name for name, backend in target.backends.items() if backend.devices == ("cuda",)]
    placed = {name: _on_virtual() if name in on_gpu else Placement(("cpu",)) for name in target.backends}
    doubtful = [name for name in target.backends if _is_doubtful(target, name)]
    if doubtful and activation.why_unavailable():
        return placed | {
            name: _on_virtual() for name in doubtful if target.backends[name].gpu_code == Sign.KERNEL
        }
    on_cpu, on_virtual = (_calls(target, doubtful, device, timeout) for device in ("cpu", VIRTUAL))
    for name in doubtful:
        is_known = name in on_gpu or target.backends[name].gpu_code == Sign.KERNEL
        placed[name] = _decide(on_cpu[name], on_virtual[name], is_known, may_use_cpu=name not in on_gpu)
    return placed


def _is_doubtful(target: Target, name: str) -> bool:
    backend = target.backends[name]
    return bool(backend.gpu_code) and backend.devices != ("cpu",) and not backend.needs_gpu_to_load


def _decide(cpu: _Call, gpu: _Call, holds_kernel: bool, may_use_cpu: bool) -> Placement:
    cpu_problem = cpu.error or cpu.obstacle
    gets_further = bool(cpu_problem) and cpu_problem != (gpu.error or gpu.obstacle)
    if not (holds_kernel or cpu.launches or gpu.launches or gets_further):
        return Placement(("cpu",))
    # Code that was written around CPU inputs may keep other tensors there too.
    if not cpu_problem and (why := gpu.obstacle or (gpu.error if gpu.was_moved else "")):
        return Placement(("cpu",), f"on the virtual GPU, {why}")
    has_cpu_path = may_use_cpu and not (cpu_problem or cpu.launches)
    return Placement(("cpu", VIRTUAL) if has_cpu_path else (VIRTUAL,))


def _calls(target: Target, names: list[str], device: str, timeout: float) -> dict[str, _Call]:
    calls: dict[str, _Call] = {}
    while left := [name for name in names if name not in calls]:
        job = run_in_worker(_call_each, target, left, device, timeout=timeout, virtual=device == VIRTUAL)
        try:
            calls.update(job)
        except WorkerDied as death:
            calls[next(name for name in left if name not in calls)] = _Call(error=death.cause)
        except UsageError as error:
            return dict.fromkeys(names, _Call(obstacle=shorten(str(error), 300)))
    return calls


def _call_each(target: Target, names: list[str], device: str) -> Iterator[tuple[str, _Call]]:
    proxy = target.load()
    variant = expand_variants(target.variants, None, first_only=True)[0]
    case = Case.on(device, target.name, target.dtypes[0], target.probed_shape, variant)
    for name in names:
        with warnings.catch_warnings(action="ignore"):
            yield name, _call(proxy, proxy.backends[name], case)


def _call(proxy: OpsProxy, backend: Backend, case: Case) -> _Call:
    before = virtual_operations()
    with session.emulate(0) if case.device == "cpu" else session.budget(0) as emulation:
        try:
            was_moved = not any(tensor.is_cuda for tensor in tensors_in(case.call_factory(proxy, 0)))
            with contextlib.suppress(session.OverBudget):  # the reference may be a kernel too
                proxy._pytorch_fallback(*case.make_inputs(proxy, 0))
            args, refused = case.make_inputs(proxy, 0), emulation.refused
        except Exception as error:
            return _Call(obstacle=f"the input factory or the reference raises {_brief(error)}")
        try:
            with contextlib.suppress(session.OverBudget):
                if not backend.declines(args, {}):
                    backend.loader()(*args)
        except Exception as error:
            if unsupported_in(error):
                return _Call(obstacle=f"it raises {_brief(error)}")
            was_moved |= isinstance(proxy.spec.inputs, Examples)
            return _Call(_is_from_launch(error), f"it raises {_brief(error)}", was_moved=was_moved)
    uses_gpu = case.device == "cpu" and (refused or virtual_operations() > before)
    return _Call(launches=bool(emulation.refused > refused or uses_gpu))


def _is_from_launch(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(("triton.", "opbench.jit.cuda")) for module in modules)


def _brief(error: Exception) -> str:
    return shorten(describe_error(error).partition("\n")[0], 300)
