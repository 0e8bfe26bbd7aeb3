"""One implementation of an op: where it runs, what it accepts, and how it is loaded."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opbench.dispatch.devices import MIXED, missing_device

Kernel = Callable[..., Any]
Checker = Callable[..., bool | str]


class Declined(RuntimeError):
    """A backend does not take these arguments. The message says why."""


class NotInstalled(ImportError):
    """An optional package is absent, as opposed to broken."""


@dataclass(eq=False)
class Backend:
    name: str
    loader: Callable[[], Kernel]
    checker: Checker | None = None
    devices: tuple[str, ...] | None = None  # None: any
    automatic: bool = True  # False: checked and timed, but dispatch never picks it
    backward: bool = True  # False: for inference only
    compiles_per_shape: bool = False  # every new shape costs seconds, so sweeps give it a budget
    deviations: Mapping[str, str] = field(default_factory=dict)  # probe pattern -> reason

    def __post_init__(self) -> None:
        self.kernel: Kernel | None = None
        self.failure: str | None = None
        self.not_installed = False
        self._lock = threading.RLock()
        _BACKENDS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    def resolve(self) -> Kernel | None:
        """Load the kernel, once. None when that failed: `failure` then holds the reason."""
        if self.kernel is None and self.failure is None:
            with self._lock:
                if self.kernel is None and self.failure is None:
                    self._load()
        return self.kernel

    def _load(self) -> None:
        self.failure = missing_device(self.devices)
        if self.failure:
            return
        try:
            kernel = self.loader()
        except KeyboardInterrupt:
            raise
        except NotInstalled as error:
            self.not_installed, self.failure = True, str(error)
        except BaseException as error:  # a vendor's import may call sys.exit, or raise a Rust panic
            self.failure = f"{type(error).__name__}: {error}"
        else:
            if callable(kernel):
                self.kernel = kernel
            else:
                self.failure = f"its loader returned {kernel!r}, not a callable"

    def wrong_device(self, device: str) -> str | None:
        if self.devices is None or device in self.devices:
            return None
        where = "several devices" if device == MIXED else device
        return f"runs on {' and '.join(self.devices)}, and the tensors are on {where}"

    def declines(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
        """The checker's reason for refusing these arguments, or None when it accepts them."""
        if not self.backward and _needs_gradient((args, dict(kwargs))):
            return "it is forward-only, and an input needs a gradient"
        if self.checker is None:
            return None
        answer = self.checker(*args, **kwargs)
        if isinstance(answer, str) and answer:
            return answer
        return None if answer else "its checker declined these arguments"


def _needs_gradient(arguments: Any) -> bool:
    return torch.is_grad_enabled() and pytree.tree_any_only(
        torch.Tensor, lambda t: t.requires_grad, arguments
    )


@dataclass(frozen=True)
class Ready:
    """A loader for a kernel that needs no loading. Unlike a lambda, it pickles."""

    kernel: Kernel

    def __call__(self) -> Kernel:
        return self.kernel


_BACKENDS: weakref.WeakSet[Backend] = weakref.WeakSet()


def _renew_locks() -> None:
    # A thread that was building a kernel during a fork does not exist in the child to release its lock.
    for backend in _BACKENDS:
        backend._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
