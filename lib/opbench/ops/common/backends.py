"""Shorthands for the `register_lazy` calls that the built-in ops have in common."""

import functools
import importlib
import importlib.util
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import autocast_is_on
from opbench.dispatch import OpsProxy
from opbench.executors import NotInstalled, Unavailable
from opbench.jit import CppKernel, CudaKernel, register_torch_compile
from opbench.jit.source import INCLUDE
from opbench.ops.common.products import without_autocast

LIGER_RELEASE = "0.8.7"  # whose source the adapters follow
LIGER_MAX_COLS = 65536  # it holds a whole row in one block

_COMMON = Path(__file__).parent
_MODULE_SUFFIXES = {"cuda_inline": "cuda", "triton": "triton", "cpp": "cpp"}

Function = Callable[..., Any]


def register_backends(
    proxy: OpsProxy,
    kernels: str,
    run: Function,
    checker: Function,
    gradient: Function | None = None,
    training_kernel: Function | None = None,
    backends: Sequence[str] = tuple(_MODULE_SUFFIXES),
) -> None:
    """Register `torch_compile`, and `backends` from the modules `<kernels>_cuda`, `_triton` and `_cpp`.

    The modules lie beside the op, and are loaded on first need. `run`, `gradient` and `training_kernel` are
    as in `register`, with the backend's module as a further first argument.
    """
    package = proxy.__module__.rpartition(".")[0]
    for backend in backends:
        if backend not in _MODULE_SUFFIXES:
            raise ValueError(f"`backends` takes {', '.join(_MODULE_SUFFIXES)}, not {backend!r}")
        module = _LazyModule(f"{package}.{kernels}_{_MODULE_SUFFIXES[backend]}")
        if importlib.util.find_spec(module.name) is None:
            raise ImportError(f"no module {module.name}: write it, or pass `backends` without {backend!r}")
        proxy.register_lazy(
            backend,
            functools.partial(_load, module.name, run),
            checker=checker,
            static_checker=True,
            gradient=functools.partial(gradient, module) if gradient else None,
            training_kernel=functools.partial(training_kernel, module) if training_kernel else None,
            sources=[_COMMON.parents[2] / f"{module.name.replace('.', '/')}.py", _COMMON, INCLUDE],
        )
    register_torch_compile(proxy)


class _LazyModule:
    """Imports a module when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # copy and pickle look for their hooks
            raise AttributeError(attribute)
        return vars(self).setdefault(attribute, getattr(importlib.import_module(self.name), attribute))

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyModule, (self.name,)


def load_kernels(module_name: str) -> Any:
    """Import a backend's module and build its C++ and CUDA kernels. Raise now if they cannot run here."""
    module = importlib.import_module(module_name)
    if module_name.endswith("_triton"):
        importlib.import_module("opbench.ops.common.triton_launch").require_driver()
    for kernel in vars(module).values():
        if isinstance(kernel, (CppKernel, CudaKernel)):
            kernel.build()
    return module


def _load(module_name: str, run: Function) -> Function:
    return functools.partial(run, load_kernels(module_name))


def register_native(
    proxy: OpsProxy,
    run: Function,
    checker: Function,
    objection: Function | None = None,
    deviations: Mapping[str, str] | None = None,
    backward: bool = True,
) -> None:
    """Register `run`, a call of PyTorch's own function in the inputs' dtype, as `torch_native`.

    It takes what `checker` accepts, unless `objection(*args)` gives a reason. Timing allows no deviation, so
    object to what PyTorch gets wrong on ordinary values, and keep `deviations` for the other probes.
    """
    proxy.register_lazy(
        "torch_native",
        functools.partial(_load_native, run),
        checker=functools.partial(_accepts, checker, objection),
        static_checker=True,
        backward=backward,
        deviations=deviations,
    )


def _load_native(run: Function) -> Function:
    @functools.wraps(run)
    def in_the_inputs_dtype(*args: Any, **kwargs: Any) -> Any:
        if not autocast_is_on():
            return run(*args, **kwargs)
        with without_autocast(_tensors(args, kwargs)[0]):
            return run(*args, **kwargs)

    return in_the_inputs_dtype


def register_liger(
    proxy: OpsProxy,
    run: Function,
    checker: Function,
    objection: Function | None = None,
    calls: Mapping[str, str] | None = None,
) -> None:
    """Register `run(liger_kernel.ops, *args)`, written against LIGER_RELEASE, as `liger`.

    It takes what `checker` accepts, unless a tensor is empty or `objection(*args)` gives a reason. Liger
    overwrites inputs and upstream gradients, so where it has no switch for that, `run` must give it copies.
    `calls` maps each autograd function that `run` applies to the parameters that it fills, in order.
    """
    proxy.register_lazy(
        "liger",
        functools.partial(_load_liger, run, dict(calls or {})),
        checker=functools.partial(_accepts, checker, functools.partial(_liger_objection, objection)),
        static_checker=True,
        devices="cuda",
    )


def refuse_create_graph() -> None:
    """For a backward that works in place: its gradients would keep the graph of what they overwrote."""
    if torch.is_grad_enabled():
        raise RuntimeError("this Liger kernel has no second derivatives, so create_graph must be False")


def too_wide_for_liger(first: Tensor, *rest: Any) -> str | None:
    """The objection of an op that works on the rows of its first tensor."""
    return f"Liger takes at most {LIGER_MAX_COLS} columns" if first.shape[-1] > LIGER_MAX_COLS else None


def _load_liger(run: Function, calls: Mapping[str, str]) -> Function:
    if importlib.util.find_spec("liger_kernel") is None:
        raise NotInstalled("Liger-Kernel is not installed: pip install liger-kernel")
    liger = importlib.import_module("liger_kernel.ops")
    for name, parameters in calls.items():
        _require_liger_function(liger, name, parameters.split())
    kernel = functools.partial(run, liger)

    @functools.wraps(kernel)
    def on_its_device(*args: Any, **kwargs: Any) -> Any:
        # Most of Liger's kernels launch on the current device.
        with torch.cuda.device(_tensors(args, kwargs)[0].get_device()):
            return kernel(*args, **kwargs)

    return on_its_device


def _require_liger_function(liger: Any, name: str, filled: list[str]) -> None:
    """`apply` takes no keywords, so in another release an argument could reach the wrong parameter."""
    try:
        forward = operator.attrgetter(f"{name}.forward")(liger)
    except AttributeError:
        raise Unavailable(f"this Liger-Kernel has no ops.{name}, which {LIGER_RELEASE} has") from None
    own = list(inspect.signature(forward).parameters.values())[1:]
    names = [each.name for each in own]
    if names[: len(filled)] != filled or any(each.default is each.empty for each in own[len(filled) :]):
        raise Unavailable(
            f"this Liger-Kernel's {name} takes ({', '.join(names)}), "
            f"and the adapter passes ({', '.join(filled)}), as for {LIGER_RELEASE}"
        )


def _liger_objection(objection: Function | None, /, *args: Any, **kwargs: Any) -> str | None:
    if not all(tensor.numel() for tensor in _tensors(args, kwargs)):
        return "Liger takes no empty tensors"
    return objection(*args, **kwargs) if objection else None


def _accepts(checker: Function, objection: Any, first: Any, /, *args: Any, **kwargs: Any) -> bool | str:
    # Since it names a parameter, `register` hands it every argument by position, with the defaults.
    if (answer := checker(first, *args, **kwargs)) is not True:
        return answer
    return (objection and objection(first, *args, **kwargs)) or True


def _tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
