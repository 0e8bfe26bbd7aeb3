"""Patch Triton's interpreter to compute what a GPU does, where the two differ.

The interpreter holds bfloat16 and fp8 as raw integers, truncates when it narrows them, lets
`maximum` propagate NaN, and checks no address.
"""

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import triton.language as tl

from opbench._compat.triton_internals import InterpreterBuilder, TensorHandle, interpreter, ir, numpy_dtype
from opbench.jit.emulator.patching import Patch, patched
from opbench.jit.emulator.spans import Span, locate
from opbench.jit.errors import KernelFault

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_stock = dict(vars(InterpreterBuilder))


def like_a_gpu(spans: Sequence[Span]) -> AbstractContextManager[None]:
    return patched([*_ARITHMETIC, *_checked_memory(spans)])


def scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    if dtype.name in _NARROW:
        return tl.tensor(_narrow(np.array([value]), dtype), dtype)
    return tl.tensor(TensorHandle(np.array([value], numpy_dtype(dtype)), dtype), dtype)


def elementwise(function: Callable[..., torch.Tensor], *args: Any) -> tl.tensor:
    """Apply a torch function to Triton values. The first one gives the result's type."""
    values = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
    result = function(*(torch.from_numpy(np.array(_widen(value.handle).data)) for value in values)).numpy()
    dtype = tl.int1 if result.dtype == bool else values[0].dtype
    shaped = max(values, key=lambda value: (len(value.shape), value.handle.data.size))
    is_narrow = dtype.name in _NARROW
    handle = _narrow(result, dtype) if is_narrow else TensorHandle(result.astype(numpy_dtype(dtype)), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if shaped.shape else dtype)


def _is_narrow(handle: TensorHandle) -> bool:
    return handle.dtype.scalar.name in _NARROW


def _widen(handle: TensorHandle) -> TensorHandle:
    if not _is_narrow(handle):
        return handle
    raw = torch.from_numpy(np.array(handle.data, ndmin=1)).view(_NARROW[handle.dtype.scalar.name])
    return TensorHandle(raw.float().numpy().reshape(np.shape(handle.data)), tl.float32)


def _narrow(data: np.ndarray, dtype: tl.dtype, towards_zero: bool = False) -> TensorHandle:
    target = _NARROW[dtype.name]
    values = torch.from_numpy(np.array(data, np.float32, ndmin=1))
    if target.itemsize == 1:  # Triton's fp8 conversions saturate
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    rounded = values.to(target)
    bits = rounded.view(torch.uint8 if target.itemsize == 1 else torch.uint16).numpy()
    if towards_zero:
        bits = bits - (rounded.float().abs() > values.abs()).numpy()
    return TensorHandle(bits.reshape(np.shape(data)), dtype)


def _cast(builder: Any, source: TensorHandle, to: tl.dtype, rounding: Any = None) -> TensorHandle:
    towards_zero = rounding is not None and rounding == ir.ROUNDING_MODE.RTZ
    wide = _widen(source)
    if to.scalar.name in _NARROW:
        return _narrow(wide.data, to.scalar, towards_zero)
    if to.scalar.is_fp8() or wide.dtype.scalar.is_fp8():
        raise NotImplementedError(f"the cast from {source.dtype} to {to.scalar} is not emulated")
    result = _stock["cast_impl"](builder, wide, to)
    if towards_zero:
        rounded_away = np.abs(result.data) > np.abs(wide.data)
        result.data = np.where(
            rounded_away, np.nextafter(result.data, result.data.dtype.type(0)), result.data
        )
    return result


def _in_float32(name: str) -> Callable[..., TensorHandle]:
    """The builder's method `name`, computed in float32 and rounded once when its operands are narrow."""

    def method(builder: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
        if not _is_narrow(first):
            return _stock[name](builder, first, *rest)
        widened = (_widen(item) if isinstance(item, TensorHandle) else item for item in rest)
        data = _stock[name](builder, _widen(first), *widened).data
        return TensorHandle(data, tl.int1) if data.dtype == bool else _narrow(data, first.dtype.scalar)

    return method


def _dot(builder: Any, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
    return _stock["create_dot"](builder, _widen(a), _widen(b), *rest)


def _clamp(builder: Any, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
    larger, smaller = (np.maximum, np.minimum) if nans == ir.PROPAGATE_NAN.ALL else (np.fmax, np.fmin)
    return builder.binary_op(builder.binary_op(x, low, larger), high, smaller)


def _histogram(builder: Any, *args: Any) -> TensorHandle:
    """Triton 3.5 holds the int32 counts as int64, and would store eight bytes for each."""
    return TensorHandle(_stock["create_histogram"](builder, *args).data.astype(np.int32), tl.int32)


def _folding_in_float32(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A reduction or scan that widens narrow operands first."""

    def retyped(tensor: tl.tensor, handle: TensorHandle) -> tl.tensor:
        return tl.tensor(handle, tl.block_type(handle.dtype, tensor.shape) if tensor.shape else handle.dtype)

    def apply_impl(fold: Any, inputs: tuple[tl.tensor, ...]) -> Any:
        if not any(_is_narrow(item.handle) for item in inputs):
            return stock(fold, inputs)
        results = stock(fold, tuple(retyped(item, _widen(item.handle)) for item in inputs))
        many = isinstance(results, (list, tuple))
        narrowed = [
            retyped(result, _narrow(result.handle.data, item.dtype)) if _is_narrow(item.handle) else result
            for item, result in zip(inputs, results if many else [results], strict=True)
        ]
        return type(results)(narrowed) if many else narrowed[0]

    return apply_impl


def _add_narrow(builder: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle) -> Any:
    """A bfloat16 atomic add, lane by lane, since lanes may share an address."""
    old = np.zeros(pointers.data.shape, values.data.dtype)
    for lane in zip(*np.nonzero(np.broadcast_to(mask.data, old.shape)), strict=True):
        cell = ctypes.c_uint16.from_address(int(pointers.data[lane]))
        old[lane] = cell.value
        operands = (TensorHandle(np.array([data[lane]]), tl.bfloat16) for data in (old, values.data))
        cell.value = int(builder.create_fadd(*operands).data[0])
    return TensorHandle(old, values.dtype.scalar)


def _checked_memory(spans: Sequence[Span]) -> list[Patch]:
    def load(builder: Any, pointers: TensorHandle, mask: TensorHandle, *rest: Any, **options: Any) -> Any:
        _check_bounds("load", pointers, mask.data, spans)
        return _stock["create_masked_load"](builder, pointers, mask, *rest, **options)

    def store(builder: Any, pointers: TensorHandle, values: Any, mask: TensorHandle, *rest: Any) -> Any:
        _check_bounds("store", pointers, mask.data, spans)
        return _stock["create_masked_store"](builder, pointers, values, mask, *rest)

    def update(builder: Any, kind: Any, pointers: TensorHandle, values: Any, mask: Any, *rest: Any) -> Any:
        _check_bounds("atomic", pointers, mask.data, spans)
        if _is_narrow(values) and kind == ir.ATOMIC_OP.FADD:
            return _add_narrow(builder, pointers, values, mask)
        return _stock["create_atomic_rmw"](builder, kind, pointers, values, mask, *rest)

    def swap(builder: Any, pointers: TensorHandle, *rest: Any) -> Any:
        _check_bounds("atomic", pointers, np.True_, spans)
        return _stock["create_atomic_cas"](builder, pointers, *rest)

    methods = {"masked_load": load, "masked_store": store, "atomic_rmw": update, "atomic_cas": swap}
    return [(InterpreterBuilder, f"create_{name}", method) for name, method in methods.items()]


def _check_bounds(kind: str, pointers: TensorHandle, mask: Any, spans: Sequence[Span]) -> None:
    addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)]
    if not addresses.size:
        return
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    low, high = int(addresses.min()), int(addresses.max()) + size
    if any(span.start <= low and high <= span.stop for span in spans):
        return
    for span in spans:
        addresses = addresses[(addresses < span.start) | (addresses > span.stop - size)]
    if addresses.size:
        where = locate(int(addresses[0]), size, spans)
        raise KernelFault(f"out-of-bounds {kind} in {addresses.size} unmasked lanes, the first {where}")


_BUILDER_METHODS = {
    **{name: _in_float32(name) for name in ("binary_op", "unary_op", "create_fma")},
    "cast_impl": _cast,
    "create_fp_to_fp": _cast,
    "create_dot": _dot,
    "create_histogram": _histogram,
    "create_clampf": _clamp,
    "create_minnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmin),
    "create_maxnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmax),
    "get_bf16": lambda builder, value: _narrow(np.array([value]), tl.bfloat16),
}
_FOLDS = (interpreter.ReduceOps, interpreter.ScanOps)
_builder = interpreter.interpreter_builder
_ARITHMETIC: list[Patch] = [
    # The interpreter would redo all integer arithmetic in 64 bits, for an assertion that it then drops.
    (_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)),
    *((InterpreterBuilder, name, method) for name, method in _BUILDER_METHODS.items()),
    *((fold, "apply_impl", _folding_in_float32(fold.apply_impl)) for fold in _FOLDS),
]
