"""Process-wide state that a kernel should leave alone, and poison for fresh memory."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(owner: Any, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _generator(generator: torch.Generator) -> _Setting:
    return (
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _numpy_state() -> tuple[Any, ...]:
    kind, keys, *rest = np.random.get_state()
    return kind, np.asarray(keys).tobytes(), *rest


def _set_numpy_state(state: Any) -> None:
    kind, keys, position, has_gauss, gauss = state
    np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(value: tuple[bool, bool]) -> None:
    # The public setter imports the compiler's configuration, which takes seconds.
    torch._C._set_deterministic_algorithms(value[0], warn_only=value[1])


def _autocast(device: str) -> _Setting:
    return lambda: torch.is_autocast_enabled(device), lambda on: torch.set_autocast_enabled(device, on)


_SETTINGS: dict[str, _Setting] = {
    "torch's random state": _generator(torch.default_generator),
    "Python's random state": (random.getstate, random.setstate),
    "NumPy's random state": (_numpy_state, _set_numpy_state),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the default device": (
        torch.get_default_device,
        lambda d: torch.set_default_device(None if d.type == "cpu" else d),
    ),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "the thread count": (torch.get_num_threads, torch.set_num_threads),
    "deterministic mode": (_determinism, _set_determinism),
    "the flushing of subnormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "cuDNN's benchmark mode": (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    "CUDA matmul precision": _flag(torch.backends.cuda.matmul, "fp32_precision"),
    "cuDNN convolution precision": _flag(torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "CPU matmul precision": _flag(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
}


def _settings() -> dict[str, _Setting]:
    if not torch.cuda.is_initialized():
        return _SETTINGS
    return _SETTINGS | {
        "the CUDA random state": _generator(torch.cuda.default_generators[torch.cuda.current_device()]),
        "the current CUDA device": (torch.cuda.current_device, torch.cuda.set_device),
        "the current CUDA stream": (torch.cuda.current_stream, torch.cuda.set_stream),
    }


class Guard:
    """Puts the state back on leaving, and lists what had changed. So all calls start alike."""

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


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """`torch.empty` and its kin give NaN, or the largest integer. Torch ties this to deterministic mode."""
    before = _determinism()
    _set_determinism((True, True))
    try:
        yield
    finally:
        _set_determinism(before)
