"""Load and launch machine code through the CUDA driver, in the context that torch uses."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from opbench.jit.geometry import Geometry
from opbench.jit.kernel import address_of
from opbench.jit.nvrtc import Binary
from opbench.jit.signature import SLOT_BYTES

LIBRARY = "libcuda.so.1"

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute

# cuda.h maps cuCtxPushCurrent and cuCtxPopCurrent to their _v2 symbols.
_PROTOTYPES = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


class Device:
    """One GPU. Its primary context is the one that the CUDA runtime, and so torch, uses."""

    def __init__(self, index: int) -> None:
        handle, major, minor, self._context = c_int(), c_int(), c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(handle), index)
        _call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, handle)
        _call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, handle)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        self.capability = 10 * major.value + minor.value
        self._shared_bytes_allowed: dict[int | None, int] = {}

    def load(self, binary: Binary) -> dict[str, c_void_p]:
        """Each function's handle, by C++ name. The module stays loaded: a CUDA graph may refer to it."""
        module, functions = c_void_p(), {name: c_void_p() for name in binary.symbols}
        with self._current():
            _call("cuModuleLoadData", byref(module), binary.image)
            for name, function in functions.items():
                _call("cuModuleGetFunction", byref(function), module, binary.symbols[name].encode())
        return functions

    def launch(self, function: c_void_p, geometry: Geometry, stream: int, packed: bytes) -> None:
        # The driver copies the arguments before it returns, so `packed` need not outlive the call.
        first = ctypes.cast(c_char_p(packed), c_void_p).value or 0
        addresses = range(first, first + len(packed), SLOT_BYTES)
        parameters = (c_void_p * len(addresses))(*addresses)
        grid, block, shared_bytes = geometry
        with self._current():
            # Static and dynamic shared memory above 48 KiB together must be asked for.
            if shared_bytes > self._shared_bytes_allowed.get(function.value, 0):
                _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                self._shared_bytes_allowed[function.value] = shared_bytes
            _call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, parameters, None)

    def target(self, function: c_void_p) -> bytes:
        """All that the stub needs to launch `function` by itself: a `Target` of stub_parts/launching.h."""
        names = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel")
        addresses = [address_of(getattr(_library(), name)) for name in names]
        allowed = self._shared_bytes_allowed.get(function.value, 0)
        return struct.pack("5Pq", *addresses, self._context.value, function.value, allowed)

    @contextmanager
    def _current(self) -> Iterator[None]:
        # The calling thread may have another GPU's context current, or (a new autograd thread) none.
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _library().cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.cache
def device(index: int) -> Device:
    return Device(index)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise RuntimeError(f"the CUDA driver did not load: {error}") from error
    for name, parameters in _PROTOTYPES.items():
        getattr(library, name).argtypes = parameters
    return library


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise error_of(name, status)


def error_of(function: str, status: int) -> RuntimeError:
    text = c_char_p()
    _library().cuGetErrorName(status, byref(text))
    return RuntimeError(f"{function} failed with {text.value.decode() if text.value else status}")
