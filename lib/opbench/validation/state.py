"""Process-wide state that a kernel should leave alone, the TF32 switches, and poison for fresh memory."""

import contextlib
import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from opbench._compat.validation import default_device, fp32_precision, set_deterministic

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

TORCH_RANDOM = "torch's random state"


def _attribute(owner: Any, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _generator(generator: torch.Generator) -> _Setting:
    return (
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


class _NumpyState:
    """NumPy's random state. `get_state` is slow, so it is called only when the raw bytes change."""

    _MT19937_BYTES = 624 * 4 + 4  # the key and the position

    def __init__(self) -> None:
        self._raw: bytes | None = None
        self._pickled = b""

    def get(self) -> bytes:
        generator, raw = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937:
            raw = ctypes.string_at(generator.ctypes.state_address, self._MT19937_BYTES)
        if raw is None or raw != self._raw:
            self._raw, self._pickled = raw, pickle.dumps(np.random.get_state(legacy=False))
        return self._pickled

    def set(self, pickled: bytes) -> None:
        np.random.set_state(pickle.loads(pickled))


_numpy = _NumpyState()


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(value: tuple[bool, bool]) -> None:
    set_deterministic(value[0], warn_only=value[1])


def _autocast(device: str) -> _Setting:
    return lambda: torch.is_autocast_enabled(device), lambda on: torch.set_autocast_enabled(device, on)


_SETTINGS: dict[str, _Setting] = {
    TORCH_RANDOM: _generator(torch.default_generator),
    "Python's random state": (random.getstate, random.setstate),
    "NumPy's random state": (_numpy.get, _numpy.set),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the default device": (
        default_device,
        lambda d: torch.set_default_device(None if d.type == "cpu" else d),
    ),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "the thread count": (torch.get_num_threads, torch.set_num_threads),
    "deterministic mode": (_determinism, _set_determinism),
    "the flushing of subnormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "cuDNN's benchmark mode": _attribute(torch.backends.cudnn, "benchmark"),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    "CUDA matmul precision": fp32_precision("cuda", "matmul"),
    "cuDNN convolution precision": fp32_precision("cuda", "conv"),
    "cuDNN RNN precision": fp32_precision("cuda", "rnn"),
    "CPU matmul precision": fp32_precision("mkldnn", "matmul"),
}


def _settings() -> dict[str, _Setting]:
    if not torch.cuda.is_initialized():
        return _SETTINGS
    return _SETTINGS | {
        "the CUDA random state": _generator(torch.cuda.default_generators[torch.cuda.current_device()]),
        "the current CUDA device": (torch.cuda.current_device, torch.cuda.set_device),
        "the current CUDA stream": (torch.cuda.current_stream, torch.cuda.set_stream),
    }


def is_random_state(name: str) -> bool:
    return name.endswith("random state")


def random_states() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _settings().items() if is_random_state(name)}


def seed_generators(seed: int) -> None:
    """Seed those that a Guard restores."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


class Guard:
    """Restores the process-wide state when the block ends. `changed` then names what had changed."""

    def __init__(self) -> None:
        self.changed: list[str] = []

    def __enter__(self) -> "Guard":
        self._before = [(name, get, put, get()) for name, (get, put) in _settings().items()]
        return self

    def __exit__(self, *exception: object) -> None:
        for name, get, put, before in self._before:
            if get() != before:
                self.changed.append(name)
                put(before)

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with a change of grad mode noted before the caller's own block undoes it."""

        def watched(*args: Any) -> Any:
            before = torch.is_grad_enabled()
            result = function(*args)
            if torch.is_grad_enabled() != before:
                self.changed.append("grad mode")
            return result

        return watched


_TF32_SWITCHES = [fp32_precision("cuda", operation) for operation in ("matmul", "conv", "rnn")]


def tf32_is_allowed() -> bool:
    """Whether cuBLAS or cuDNN may round float32 operands to TF32. cuDNN may by default."""
    return any(get() == "tf32" for get, _ in _TF32_SWITCHES)


@contextlib.contextmanager
def tf32(device: str, *, allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in cuBLAS and cuDNN meanwhile. Does nothing for the CPU."""
    if device == "cpu":
        yield
        return
    # PyTorch has older switches too, and reading one raises if it disagrees with the newer ones.
    older: list[tuple[_Setting, Any]] = [
        (_attribute(torch.backends.cudnn, "allow_tf32"), allowed),
        (
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            "high" if allowed else "highest",
        ),
    ]
    with contextlib.ExitStack() as restore:
        for get, put in (*_TF32_SWITCHES, fp32_precision("mkldnn", "matmul")):  # the older ones set these too
            restore.callback(put, get())
        for (get, put), value in older:
            with contextlib.suppress(RuntimeError):  # they disagree already
                restore.callback(put, get())
                put(value)
        for get, put in _TF32_SWITCHES:
            if (get() == "tf32") != allowed:
                put("tf32" if allowed else "ieee")
        yield


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """Makes `torch.empty` and its kin give NaN or the largest integer, by way of deterministic mode."""
    before = _determinism()
    _set_determinism((True, True))
    try:
        yield
    finally:
        _set_determinism(before)
