"""ctypes bindings for the functions of runtime/library.cpp."""

import ctypes
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_ERROR = c_char_p  # null, or the message of a RuntimeError
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "install": (_ERROR,),
    "start": (_ERROR, c_void_p),
    "operations": (c_int64,),
    "allocated": (c_int64,),
    "peak": (c_int64,),
    "reset_peak": (None,),
    "limit_memory": (None, c_int64),
    "resize_storage": (_ERROR, c_void_p, c_size_t),
    "block_at": (c_bool, c_void_p, c_void_p),
    "storage_at": (c_void_p, c_void_p),
    "set_sync_debug_mode": (None, c_int),
    "current_stream": (c_int64,),
    "set_stream": (None, c_int64),
    "sleep": (None, c_double),
    "synchronize": (_ERROR,),
    "event_time": (c_double, c_void_p),
    "all_streams_wait": (None, c_void_p),
    "record_all_streams": (None, c_void_p),
    "begin_kernel": (_ERROR, c_void_p, c_size_t),
    "end_kernel": (None, c_void_p, c_size_t, c_int64),
    "is_capturing": (c_bool,),
    "captured_nodes": (c_size_t,),
    "begin_capture": (_ERROR,),
    "end_capture": (_ERROR, c_void_p),
    "free_graph": (None, c_void_p),
    "set_replaying": (None, c_bool),
    "replay": (_ERROR, c_void_p, c_size_t, c_size_t),
}


class _Library:
    def load(self, path: str) -> None:
        loaded = ctypes.CDLL(path)
        for name, (result, *parameters) in _PROTOTYPES.items():
            function = loaded[f"virtual_{name}"]
            function.restype, function.argtypes = result, parameters
            if result is _ERROR:
                function.errcheck = _raise_if_set  # type: ignore[assignment]
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: the virtual GPU's library is not loaded")


def _raise_if_set(message: bytes | None, *_: Any) -> None:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


runtime = _Library()
