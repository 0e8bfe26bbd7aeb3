"""Make `triton.language` and jitted functions callable as plain Python, for the length of one launch."""

import functools
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton.language as tl
from triton import JITFunction, KernelInterface

from opbench._compat.triton_internals import REWRITE_GLOBALS, core, interpreter, patch_language
from opbench.jit.emulator import triton_semantics
from opbench.jit.emulator.patching import Patch, patched, recorded_patches

KERNEL_MARK = "__opbench_kernel__"  # a global of every rewritten function

_JITTED = (JITFunction, interpreter.InterpretedFunction)
_SAME_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    "fast_dividef": torch.div,
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "fast_tanhf": torch.tanh,
    "div_rn": torch.div,
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: torch.where((x - x.trunc()).abs() == 0.5, x + 0.5 * x.sign(), x.round()),
}
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextmanager
def interpreted() -> Iterator[Callable[[Any], Any]]:
    """Yields a function that maps a kernel's Python function to its interpreted form."""
    runnable = functools.cache(_runnable)

    def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runnable(kernel.fn)(*args, **kwargs)

    with patched([*_language_patches(), *((owner, "__call__", call) for owner in _JITTED)]):
        yield runnable


@functools.cache
def _language_patches() -> list[Patch]:
    """What the interpreter patches in `triton.language`. Working that out takes longer than most launches."""
    owners = {tl, core, tl.math, *(item for item in vars(core).values() if isinstance(item, type))}
    sees_both = types.SimpleNamespace(__globals__={"tl": tl, "core": core})
    recorded = recorded_patches(owners, lambda: patch_language(sees_both))
    patches = {(owner, name): value for owner, name, value in recorded}
    for name, member in vars(tl.tensor).items():
        if isinstance(member, _JITTED):  # `x.sum()` and the like, which only the compiler binds
            patches[tl.tensor, name] = lambda *args, _member=member, **kwargs: _member(*args, **kwargs)
    patches[tl.tensor, "__index__"] = lambda tensor: int(tensor.handle.data.item())
    patches[tl, "range"] = _range
    return [(owner, name, value) for (owner, name), value in patches.items()]


def _range(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """As in compiled Triton, the loop variable is a tensor, as wide as the widest bound."""
    bounds = bounds if step is None else (*bounds, step)
    numbers = range(*bounds)
    wide = any(isinstance(bound, tl.tensor) and bound.dtype.primitive_bitwidth == 64 for bound in bounds)
    dtype = tl.int64 if wide or max(abs(numbers.start), abs(numbers.stop)) >= 2**31 else tl.int32
    return (triton_semantics.scalar(number, dtype) for number in numbers)


def _runnable(function: Any) -> Any:
    """The interpreter's rewrite of `function`, in a copy of its namespace, so its module is left alone."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    visible = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    if function not in _rewritten:
        copy = types.FunctionType(function.__code__, dict(visible), closure=function.__closure__)
        rewritten = interpreter.FunctionRewriter(copy).rewrite_ast()
        _rewritten[function] = rewritten.__code__, rewritten.__defaults__
    code, defaults = _rewritten[function]
    namespace = {"range": _range, KERNEL_MARK: True, **REWRITE_GLOBALS}
    namespace |= {name: _stand_in(visible[name]) for name in _names(code) if name in visible}
    return types.FunctionType(code, namespace, function.__name__, defaults)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _stand_in(value: Any) -> Any:
    """What a kernel gets for a global that it imported by name."""
    if isinstance(value, types.ModuleType):
        return _Libdevice() if value.__name__.endswith(".libdevice") else value
    if not isinstance(value, types.FunctionType):
        return value
    if value.__module__.endswith(".libdevice"):
        return getattr(_Libdevice(), value.__name__)
    return getattr(tl, value.__name__, value) if core.is_builtin(value) else value


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if name not in _LIBDEVICE:
                raise NotImplementedError(f"libdevice.{name} is not emulated")
            return triton_semantics.elementwise(_LIBDEVICE[name], *args)

        return call


def _launch_through_run(owner: Any) -> None:
    """Send every launch of an interpreted kernel through its class's `run`, where it can be intercepted."""

    def attribute(kernel: Any, name: str) -> Any:
        return (
            functools.partial(owner.run, kernel) if name == "run" else object.__getattribute__(kernel, name)
        )

    owner.run = lambda kernel, /, *args, **kwargs: vars(kernel)["run"](*args, **kwargs)
    owner.pre_run_hooks = ()
    owner.__getattribute__ = attribute
    owner.__getitem__ = KernelInterface.__getitem__


if not hasattr(interpreter.InterpretedFunction, "run"):  # Triton 3.5 has it on instances, and bypasses it
    _launch_through_run(interpreter.InterpretedFunction)
