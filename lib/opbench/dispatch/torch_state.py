"""What PyTorch is doing around a call, and how to step out of it. Most of this has no public name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, fake_tensor_tls, maybe_get_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy, functional
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_in_func_transform = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_included = torch._C._dispatch_tls_is_dispatch_key_included


def transform_is_active() -> bool:
    return (
        _in_func_transform()
        or _in_jit_trace()
        or in_forward_mode()
        or _is_included(DispatchKey.PreDispatch)
        or (_dispatch_modes() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
    )


def holds_no_data(values: Any) -> bool:
    """Whether a meta or fake tensor is among `values`."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_meta or type(value) is FakeTensor:
                return True
        elif isinstance(value, (list, tuple)) and holds_no_data(value):
            return True
    return False


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def func_transforms() -> set[str]:
    """The active `torch.func` transforms, out of Vmap, Grad, Jvp and Functionalize."""
    return {layer.key().name for layer in _functorch.get_interpreter_stack() or ()}


def opaque_to_operators() -> str | None:
    """The active transform that only plain PyTorch can serve, if any."""
    if in_forward_mode():
        return "forward-mode autograd"
    if _in_jit_trace():
        return "torch.jit.trace"
    return "torch.func.functionalize" if "Functionalize" in func_transforms() else None


def innermost(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: Tensor) -> bool:
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return _functorch.is_batchedtensor(tensor) or is_batched(_functorch.get_unwrapped(tensor))


def one_sample(tensor: Tensor) -> Tensor:
    """The values that the first iteration of a loop would see, in place of vmap."""
    if isinstance(tensor, FunctionalTensor):
        return one_sample(tensor.from_functional())
    if not _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach()
    inner = one_sample(_functorch.get_unwrapped(tensor))
    if not _functorch.is_batchedtensor(tensor):
        return inner
    dim = _functorch.maybe_get_bdim(tensor)
    return inner.select(dim, 0) if inner.shape[dim] else inner.new_zeros(tensor.shape)


def is_ordinary(tensor: Tensor) -> bool:
    """Dense, and of no subclass that has its own idea of each operator."""
    tensor = innermost(tensor)
    return type(tensor) in _ORDINARY_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def fake_mode_of(tensors: list[Tensor]) -> FakeTensorMode | None:
    active: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return active or next(filter(None, map(maybe_get_fake_mode, tensors)), None)


@contextlib.contextmanager
def lenient(mode: FakeTensorMode | None) -> Iterator[None]:
    """Lets a reference use real constants, and sizes that never reach its results, among fake tensors."""
    shapes = mode and mode.shape_env
    before, fake_tensor_tls.allow_non_fake_inputs_override = (
        fake_tensor_tls.allow_non_fake_inputs_override,
        True,
    )
    try:
        with shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext():
            yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def _keys(*keys: DispatchKey) -> DispatchKeySet:
    result = DispatchKeySet(keys[0])
    for key in keys[1:]:
        result = result.add(key)
    return result


_AT_FIRST = _keys(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)
_FOR_MODES = _keys(DispatchKey.Python, DispatchKey.PythonTLSSnapshot, DispatchKey.PythonDispatcher)
AUTOCAST_KEYS = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")]
_AUTOCAST = _keys(*AUTOCAST_KEYS)


def dispatch_afresh() -> contextlib.AbstractContextManager[None]:
    """Within an operator's kernel, autograd and more are switched off. This restores a new thread's state."""
    included = _AT_FIRST | (torch._C._dispatch_tls_local_include_set() & _FOR_MODES)
    return torch._C._ForceDispatchKeyGuard(included, _AUTOCAST)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No transform, tracer or mode sees what runs inside."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        if _dispatch_modes() or _is_included(DispatchKey.PreDispatch):  # it imports the tracer, which is slow
            stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(dispatch_afresh())
        stack.enter_context(torch.no_grad())
        yield
