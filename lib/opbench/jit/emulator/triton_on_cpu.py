"""Inside `emulate()`: send the launches of Triton kernels that are given CPU tensors to the emulator."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from triton import JITFunction

from opbench._compat.triton_internals import CONFIG_TRIAL, Autotuner, InterpretedFunction
from opbench.jit.emulator import session, triton_autotune
from opbench.jit.emulator.patching import Patch, patched
from opbench.jit.emulator.triton_compile import twin_of
from opbench.jit.emulator.triton_launch import Driver, compile_for_emulator, tensors_among

_driver = functools.cache(Driver)


def intercepted() -> AbstractContextManager[None]:
    return patched(
        [
            (JITFunction, "run", _on_cpu(JITFunction.run, _compiling_to_ptx)),
            (Autotuner, "run", _on_cpu(Autotuner.run, _tuning_without_times)),
            (InterpretedFunction, "run", _compiled_on_cpu(InterpretedFunction.run)),
        ]
    )


def _is_on_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(tensor.is_cuda for tensor in tensors_among((*args, *kwargs.values())))


def _on_cpu(run: Callable[..., Any], patches_for: Callable[[Any, Driver], list[Patch]]) -> Callable[..., Any]:
    @functools.wraps(run)
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_on_gpu(args, kwargs):
            return run(kernel, *args, **kwargs)
        driver = _driver(session.architecture())
        with session.lock, driver.activated(), patched(patches_for(kernel, driver)):
            return run(kernel, *args, **kwargs)

    return launch


def _compiling_to_ptx(kernel: Any, driver: Driver) -> list[Patch]:
    kernel.device_caches[driver.get_current_device()]  # making this entry sets `compile`
    return [(kernel, "compile", compile_for_emulator)]


def _tuning_without_times(tuner: Any, driver: Driver) -> list[Patch]:
    """A card must not inherit a choice that was made here, in memory or on disk."""
    choices = vars(tuner).setdefault("emulated_choices", {}).setdefault(driver.architecture, {})
    trial = triton_autotune.untimed(getattr(type(tuner), CONFIG_TRIAL))
    changes = {"cache": choices, "cache_results": False, CONFIG_TRIAL: functools.partial(trial, tuner)}
    return [(tuner, name, value) for name, value in changes.items()]


def _compiled_on_cpu(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (
            run(kernel, *args, **kwargs) if _is_on_gpu(args, kwargs) else twin_of(kernel).run(*args, **kwargs)
        )

    return launch
