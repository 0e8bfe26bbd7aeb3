"""Where each backend is checked when there is no card: on the CPU, on the virtual GPU, or on both.

A backend that declares its devices goes there. One that shows no sign of GPU code stays on the CPU. The rest
are tried on each, in workers, at their default shape.
"""

import contextlib
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opbench.dispatch import Backend, OpsProxy
from opbench.dispatch.devices import virtual_operations
from opbench.errors import UsageError, describe_error, shorten
from opbench.jit import emulate
from opbench.jit.emulator import session
from opbench.process.workers import WorkerDied, run_in_worker, set_phase
from opbench.targets.cases import VIRTUAL, Case, expand_variants
from opbench.targets.deaths import ends_op, is_costly, is_large
from opbench.targets.examples import examples_behind
from opbench.targets.gpu_code import Sign
from opbench.targets.objects import held_tensors
from opbench.targets.op_failures import IN_FACTORY, IN_REFERENCE
from opbench.targets.target import Target
from opbench.text import printable
from opbench.virtual import activation
from opbench.virtual.card import unsupported_in

_MOST_VARIANTS = 8
_MOST_PROGRAMS = 40  # of a launch on the virtual GPU; a larger one ends the call
_MIXED_DEVICES = re.compile("on the same device|cpu tensor|must be on cuda|convert cuda")


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]  # "cpu", "virtual" or both
    note: str = ""  # why GPU code is emulated on CPU tensors after all


@dataclass(frozen=True)
class _Observation:
    """What one call of a backend showed."""

    launches: bool = False  # a Triton or CUDA kernel, or on the CPU anything of the virtual GPU's
    error: str = ""  # the backend's own
    obstacle: str = ""  # what kept it from being called, or from running here at all
    meets_limit: bool = False  # the obstacle is in the backend, and no fault of its own


def placements(target: Target, names: list[str], device: Any, timeout: float) -> dict[str, Placement]:
    """The devices on which to check each of these backends, given the user's `device` option."""
    chosen = target.select_device(device)
    if chosen == VIRTUAL:
        return {name: _on_virtual() for name in names}
    if not target.is_split(device):
        return dict.fromkeys(names, Placement((chosen,)))
    target.placements.update(_place(target, [n for n in names if n not in target.placements], timeout))
    return {name: target.placements[name] for name in names}


def _on_virtual() -> Placement:
    if why := activation.why_unavailable():
        return Placement(("cpu",), f"the virtual GPU is unavailable: {why}")
    return Placement((VIRTUAL,))


def _place(target: Target, names: list[str], timeout: float) -> dict[str, Placement]:
    on_gpu = [name for name in names if target.backends[name].devices == ("cuda",)]
    placed = {name: _on_virtual() if name in on_gpu else Placement(("cpu",)) for name in names}
    doubtful = [name for name in names if _is_doubtful(target, name)]
    if doubtful and activation.why_unavailable():
        return placed | {
            name: _on_virtual() for name in doubtful if target.backends[name].gpu_code == Sign.KERNEL
        }
    on_cpu, on_virtual = (_calls(target, doubtful, device, timeout) for device in ("cpu", VIRTUAL))
    for name in doubtful:
        sign = Sign.KERNEL if name in on_gpu else target.backends[name].gpu_code
        placed[name] = _decide(on_cpu[name], on_virtual[name], sign, may_use_cpu=name not in on_gpu)
    return placed


def _is_doubtful(target: Target, name: str) -> bool:
    backend = target.backends[name]
    return bool(backend.gpu_code) and backend.devices != ("cpu",) and not backend.needs_gpu_to_load


def _decide(cpu: _Observation, gpu: _Observation, sign: Sign, may_use_cpu: bool) -> Placement:
    cpu_problem, gpu_problem = cpu.error or cpu.obstacle, gpu.error or gpu.obstacle
    gets_further = bool(cpu_problem) and cpu_problem != gpu_problem
    holds_kernel = sign == Sign.KERNEL or (sign == Sign.NEARBY and not gpu_problem)
    if not (holds_kernel or cpu.launches or gpu.launches or gets_further):
        return Placement(("cpu",))
    if cpu.launches and not cpu_problem and gpu.obstacle:
        return Placement(("cpu",), f"on the virtual GPU, {gpu.obstacle}")
    has_cpu_path = may_use_cpu and not (cpu_problem or cpu.launches)
    return Placement(("cpu", VIRTUAL) if has_cpu_path else (VIRTUAL,))


def _calls(target: Target, names: list[str], device: str, timeout: float) -> dict[str, _Observation]:
    calls: dict[str, _Observation] = {}
    notice = printable(f"Still trying where {target.name} runs; a call may take up to {timeout:g} s.")
    while left := [name for name in names if name not in calls]:
        if failure := target.state.failure:
            return calls | dict.fromkeys(left, _Observation(error=failure.symptom))
        job = run_in_worker(
            _call_each, target, left, device, timeout=timeout, virtual=device == VIRTUAL, notice=notice
        )
        is_first_case = device == "cpu" and not calls and not is_large(target.probed_shape)
        try:
            for name, observation in job:
                is_first_case = False
                calls |= {name: observation} if observation else {}
        except WorkerDied as death:
            if ends_op(target, death, on_first_case=is_first_case):
                continue
            if is_costly(death):  # each backend's turn would end alike
                return dict.fromkeys(left, _Observation(error=death.summary)) | calls
            calls[next(name for name in left if name not in calls)] = _Observation(error=death.summary)
        except UsageError as error:
            return dict.fromkeys(names, _Observation(obstacle=shorten(str(error), 300)))
    return calls


def _call_each(target: Target, names: list[str], device: str) -> Iterator[tuple[str, _Observation | None]]:
    """Call each backend, and yield its most telling call: it may launch for one dtype or variant only.

    None comes after every call, to say that the factory and the reference have answered.
    """
    proxy, variants = target.load(), expand_variants(target.variants, None)
    kinds = [(dtype, variants[0]) for dtype in target.dtypes]
    kinds += [(target.dtypes[0], variant) for variant in variants[1:_MOST_VARIANTS]]
    cases = [Case.on(device, target.name, dtype, target.probed_shape, variant) for dtype, variant in kinds]
    for name in names:
        calls = []
        for case in cases:
            with warnings.catch_warnings(action="ignore"):
                calls.append(_call(proxy, proxy.backends[name], case))
            yield name, None
        limited = next((call for call in calls if call.meets_limit), None)
        telling = limited or max(calls, key=lambda call: (call.launches, not call.obstacle, not call.error))
        yield name, replace(telling, launches=any(call.launches for call in calls))


def _call(proxy: OpsProxy, backend: Backend, case: Case) -> _Observation:
    set_phase(IN_FACTORY)
    before = virtual_operations()
    with emulate(0) if case.device == "cpu" else session.budget(_MOST_PROGRAMS) as emulation:
        try:
            is_for_cpu = examples_behind(proxy.spec.inputs) or not any(
                tensor.is_cuda for tensor in held_tensors(case.call_factory(proxy, 0))
            )
            set_phase(IN_REFERENCE)
            with contextlib.suppress(session.OverBudget):  # the reference may be a kernel too
                proxy._pytorch_fallback(*case.make_inputs(proxy, 0))
            args, earlier = case.make_inputs(proxy, 0), emulation.launches + emulation.refused
        except Exception as error:
            return _Observation(obstacle=f"the input factory or the reference raises {_brief(error)}")
        set_phase(backend.name)
        try:
            with contextlib.suppress(session.OverBudget):
                if not backend.declines(args, {}):
                    backend.loader()(*args)
        except Exception as error:
            problem = f"it raises {_brief(error)}"
            # Code that was written around CPU inputs may keep other tensors there too.
            if unsupported_in(error) or (is_for_cpu and case.virtual and _MIXED_DEVICES.search(str(error))):
                return _Observation(obstacle=problem, meets_limit=True)
            return _Observation(_is_from_launch(error), problem)
    uses_gpu = case.device == "cpu" and (earlier or virtual_operations() > before)
    return _Observation(launches=bool(emulation.launches + emulation.refused > earlier or uses_gpu))


def _is_from_launch(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(("triton.", "opbench.jit.cuda")) for module in modules)


def _brief(error: Exception) -> str:
    return shorten(describe_error(error).partition("\n")[0], 300)
