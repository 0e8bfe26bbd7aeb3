"""One implementation of an op: where it runs, what it accepts, and how it is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from opbench.dispatch.devices import MIXED, missing_device
from opbench.dispatch.runners import Descriptor, Kernel, LazyRunner, Unavailable
from opbench.dispatch.torch_state import SCALAR_TYPES
from opbench.sources import on_behalf_of
from opbench.tensors import tensors_in

__all__ = ["NATIVE", "REFERENCE", "Backend", "Checker", "Declined", "Kernel", "needs_gradient"]

REFERENCE = "pytorch"
NATIVE = "torch_native"  # PyTorch's own function for the op
FORWARD_ONLY = "it is forward-only, and an input needs a gradient"

Checker = Callable[..., bool | str]


class Declined(RuntimeError):
    """A backend does not take these arguments. The message says why."""


@dataclass(eq=False)
class Backend:
    """A kernel's loader, with the options that it was registered with."""

    descriptor: Descriptor
    loader: Callable[[], Kernel]
    checker: Checker | None = None
    devices: tuple[str, ...] | None = None  # None: any
    automatic: bool = True  # False: it serves calls only when pinned or tuned
    backward: bool = True  # False: for inference only
    reuses_buffers: bool = False  # in training, it may overwrite its inputs, outputs and upstream gradients
    compiles_per_shape: bool = False  # every new shape costs seconds, so sweeps give it a budget
    deviations: Mapping[str, str] = field(default_factory=dict)  # probe pattern -> reason
    static_checker: bool = False  # its answers may be cached
    origins: tuple[Any, ...] = ()  # the user's functions, the kernel or its loader first
    sources: tuple[Path, ...] = ()  # further files and folders that it depends on
    joins_defaults: bool = True  # False: it came from an executor, whose place the user sets

    def __post_init__(self) -> None:
        self.name = str(self.descriptor)
        self.executor = self.descriptor.backend
        self.runner = LazyRunner(self.descriptor, self._load_and_record)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def kernel(self) -> Kernel | None:
        return self.runner.get_if_built()

    @property
    def failure(self) -> str | None:
        return self.runner.failure

    def resolve(self) -> Kernel | None:
        """Load the kernel, once. None when that failed: `failure` then holds the reason."""
        return self.runner.try_get()

    def _load_and_record(self, /, **config: Any) -> Kernel:
        with on_behalf_of(self):
            return self._load(**config)

    def _load(self, /, **config: Any) -> Kernel:
        if reason := missing_device(self.devices):
            raise Unavailable(reason)
        return self.loader()  # which has the configuration bound

    def wrong_device(self, device: str) -> str | None:
        if self.devices is None or device in self.devices:
            return None
        where = "several devices" if device == MIXED else device
        return f"runs on {' and '.join(self.devices)}, and the tensors are on {where}"

    def declines(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
        """Return the reason for refusing these arguments, or None when it accepts them."""
        if not self.backward and needs_gradient((*args, *kwargs.values())):
            return FORWARD_ONLY
        if self.checker is None:
            return None
        answer = self.checker(*args, **kwargs)
        if isinstance(answer, str) and answer:
            return answer
        return None if answer else "its checker declined these arguments"

    def passes_checker(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        answer = self.checker(*args, **kwargs)  # type: ignore[misc]
        return answer is True or (not isinstance(answer, str) and bool(answer))


def needs_gradient(arguments: Any) -> bool:
    """Whether autograd is on, and a tensor in `arguments`, at any depth, requires a gradient."""
    if torch.is_grad_enabled():
        for value in arguments if type(arguments) in (tuple, list) else tensors_in(arguments):
            if isinstance(value, torch.Tensor):
                if value.requires_grad:
                    return True
            elif type(value) not in SCALAR_TYPES and needs_gradient(value):
                return True
    return False
