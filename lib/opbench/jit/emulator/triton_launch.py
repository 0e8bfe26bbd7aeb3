"""Run Triton launches in Triton's interpreter, without TRITON_INTERPRET."""

import dataclasses
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction

from opbench._compat.triton_internals import Autotuner, CUDAOptions, as_kernel_value, interpreter
from opbench.jit.emulator import session, triton_language, triton_semantics
from opbench.jit.emulator.patching import patched
from opbench.jit.emulator.spans import spans_of
from opbench.jit.errors import KernelFault
from opbench.jit.geometry import MAX_GRID, checked_extent

Launch = tuple[Callable[[], None], list[torch.Tensor]]

_one_at_a_time = threading.RLock()  # the interpreter's state is global
_LAUNCH_OPTIONS = {field.name for field in dataclasses.fields(CUDAOptions)}


def intercepted() -> AbstractContextManager[None]:
    replacements = (
        (JITFunction, _run),
        (interpreter.InterpretedFunction, _run),
        (Autotuner, _run_first_config),
    )
    return patched((owner, "run", _on_cpu(run, owner.run)) for owner, run in replacements)


def _on_cpu(emulated: Callable[..., Any], native: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(native)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_gpu = any(tensor.is_cuda for tensor in _tensors((*args, *kwargs.values())))
        return (native if on_gpu else emulated)(kernel, *args, **kwargs)

    return run


def _run_first_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch the first configuration that pruning leaves, since emulation gives no times."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    config = tuner.prune_configs(kwargs)[0] if len(tuner.configs) > 1 else tuner.configs[0]
    if config.pre_hook is not None:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    tuner.nargs, tuner.best_config = None, config
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if not warmup and session.current():
        prepare_call(kernel, args, kwargs, grid)[0]()


def prepare_call(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Launch:
    """As `prepare`, from what `kernel[grid](*args, **kwargs)` is given."""
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    arguments = _bind(kernel.fn, args, kwargs)
    return prepare(kernel.fn, arguments, grid(dict(arguments)) if callable(grid) else grid)


def prepare(function: Callable[..., Any], arguments: dict[str, Any], grid: Sequence[int]) -> Launch:
    """Check a launch against the budget. Returns a function that runs it, and its tensors."""
    extent = checked_extent("grid", tuple(grid), MAX_GRID)
    session.admit_triton(function.__name__, math.prod(extent))
    tensors = tensors_of(arguments)
    for name, tensor in tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"{function.__name__}: {name} is on {tensor.device}, which cannot be emulated")

    def run() -> None:
        with (
            _one_at_a_time,
            np.errstate(all="ignore"),
            triton_semantics.like_a_gpu(spans_of(tensors)),
            triton_language.interpreted() as runnable,
        ):
            values = {name: _convert(function, name, value) for name, value in arguments.items()}
            _run_programs(runnable(function), values, extent)

    return run, [tensor for _, tensor in tensors]


def tensors_of(arguments: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [(name, tensor) for name, value in arguments.items() for tensor in _tensors((value,))]


def _run_programs(function: Callable[..., Any], values: dict[str, Any], extent: tuple[int, ...]) -> None:
    interpreter.interpreter_builder.set_grid_dim(*extent)
    # Last program first: a GPU promises no order, and a kernel that counts on the obvious one should fail.
    for program in itertools.product(*(reversed(range(size)) for size in extent)):
        interpreter.interpreter_builder.set_grid_idx(*program)
        try:
            function(**values)
        except KernelFault as fault:
            place = f"in {function.__name__}, program {program}{_source_lines(fault)}"
            raise KernelFault(f"{fault} ({place})") from None


def _source_lines(fault: KernelFault) -> str:
    frames = inspect.getinnerframes(fault.__traceback__, context=0) if fault.__traceback__ else []
    in_kernels = [frame for frame in frames if triton_language.KERNEL_MARK in frame.frame.f_globals]
    return "".join(f", {frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in reversed(in_kernels))


def _bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    own = {
        key: value
        for key, value in kwargs.items()
        if key in signature.parameters or key not in _LAUNCH_OPTIONS
    }
    bound = signature.bind(*args, **own)
    bound.apply_defaults()
    return dict(bound.arguments)


def _tensors(values: tuple[Any, ...]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # descriptors, `reinterpret`
            yield base


def _convert(function: Callable[..., Any], name: str, value: Any) -> Any:
    """A launch argument as the kernel sees it."""
    annotation = function.__annotations__.get(name)
    if annotation is tl.constexpr or "constexpr" in str(annotation):
        return value
    if isinstance(annotation, str):
        annotation = getattr(tl, annotation.rpartition(".")[2], None)
    if isinstance(value, (int, float)) and isinstance(annotation, tl.dtype):
        return triton_semantics.scalar(value, annotation)
    if isinstance(value, (bool, float)):
        return triton_semantics.scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
    if isinstance(value, int) and 2**31 <= value < 2**63:  # the interpreter would make the low ones unsigned
        return triton_semantics.scalar(value, tl.int64)
    return as_kernel_value(value)
