"""The proxy: one callable in front of an op's backends."""

import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from opbench.dispatch.backend import Backend, Checker, Declined, Kernel, Ready
from opbench.dispatch.devices import default_device, device_of
from opbench.dispatch.external import ExternalBackend
from opbench.dispatch.fallback import FallbackWarning, is_strict_mode
from opbench.dispatch.spec import OpSpec
from opbench.dispatch.transforms import Transforms, is_transformed

REFERENCE = "pytorch"
DEFAULT_ORDER = ("external_accel", "cuda_inline", "triton", "cpp")
DEVICES_BY_NAME: dict[str, tuple[str, ...]] = {"cuda_inline": ("cuda",), "triton": ("cuda",), "cpp": ("cpu",)}
ON_REQUEST_ONLY = ("torch_compile", "liger")

F = TypeVar("F", bound=Kernel)

_lock = threading.RLock()


class OpsProxy(Transforms):
    """Calls the first backend that is available and accepts the arguments.

    Make one with `opbench.op`, or subclass it: define `_pytorch_fallback`, and optionally
    `_external_accel_name` and `_get_cuda_kernel()`.
    """

    spec = OpSpec()
    _external_accel_name: Any = None
    # Made on first use, so that a subclass need not call `__init__`. Replaced, never changed in place.
    _backends: dict[str, Backend] | None = None
    _warned: frozenset[str] = frozenset()

    def _pytorch_fallback(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _pytorch_fallback")

    def _get_cuda_kernel(self) -> Any:
        """Build and return the `cuda_inline` kernel."""
        return None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_traced(*args, **kwargs)
        if is_transformed(args, kwargs):
            return self._call_transformed(*args, **kwargs)
        return self._dispatch(*args, **kwargs)

    def _choose(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Backend:
        device = device_of((*args, *kwargs.values()) if kwargs else args) or default_device()
        for backend in (self._backends or self.backends).values():
            if not backend.automatic or backend.wrong_device(device) or backend.declines(args, kwargs):
                continue
            if backend.resolve() is not None:
                return backend
        raise AssertionError("the reference accepts every call")

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        backend = self._choose(args, kwargs)
        if backend.name == REFERENCE:
            self._report_fallback(device_of((*args, *kwargs.values())) or default_device(), args, kwargs)
        assert backend.kernel is not None
        return backend.kernel(*args, **kwargs)

    def call_with_backend(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run that backend or raise. Never falls back and never emulates."""
        backend = (self._backends or self.backends).get(name)
        if backend is None:
            raise ValueError(f"{self.name} has no backend {name!r}; it has: {', '.join(self.backends)}")
        kernel = backend.kernel or backend.resolve()
        if kernel is None:
            raise RuntimeError(
                f"backend {name!r} of {self.name} is unavailable: {backend.failure}. "
                f"Available: {', '.join(self.available_backends())}"
            )
        device = device_of((*args, *kwargs.values()) if kwargs else args)
        reason = (device and backend.wrong_device(device)) or backend.declines(args, kwargs)
        if reason:
            raise Declined(f"backend {name!r} of {self.name} declined: {reason}")
        return kernel(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.__dict__.get("name") or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self.__dict__["name"] = name

    @property
    def backends(self) -> Mapping[str, Backend]:
        """Every backend, available or not, in dispatch order."""
        with _lock:
            if self._backends is None:
                self._backends = _in_order(self._declared_backends())
            return self._backends

    @property
    def backend(self) -> str:
        """The first available backend for the default device."""
        device = default_device()
        serving = (b for b in self.backends.values() if b.automatic and not b.wrong_device(device))
        return next(backend.name for backend in serving if backend.resolve() is not None)

    def available_backends(self) -> list[str]:
        return [name for name, backend in self.backends.items() if backend.resolve() is not None]

    def explain(self, /, *args: Any, **kwargs: Any) -> "Explanation":
        """For each backend, "chosen" or why it would not serve this call. Runs no kernel."""
        device = device_of((*args, *kwargs.values())) or default_device()
        answers, chosen = Explanation(), None
        for name, backend in self.backends.items():
            if reason := backend.wrong_device(device):
                answers[name] = reason
            elif not backend.automatic:
                answers[name] = "serves calls only when asked for by name"
            elif reason := backend.declines(args, kwargs):
                answers[name] = f"declined: {reason}"
            elif backend.resolve() is None:
                answers[name] = f"unavailable: {backend.failure}"
            elif chosen:
                answers[name] = f"comes after {chosen}"
            else:
                answers[name], chosen = "chosen", name
        return answers

    def register(
        self,
        name: str,
        *,
        checker: Checker | None = None,
        devices: str | Sequence[str] | None = None,
        automatic: bool | None = None,
        backward: bool = True,
        deviations: Mapping[str, str] | None = None,
    ) -> Callable[[F], F]:
        """Decorator that adds a backend, or replaces the one of that name.

        Args:
            checker: takes the op's arguments; True accepts, and False or a reason declines.
            devices: device types served. Default: cuda for `triton` and `cuda_inline`, cpu for `cpp`,
                else any.
            automatic: False keeps dispatch from picking it; it is still checked and timed.
            backward: False for an inference-only kernel; it then declines inputs that need a gradient.
            deviations: known failures, as probe name or glob pattern -> reason.
        """
        _require_name(name)

        def add(kernel: F) -> F:
            if not callable(kernel):
                raise TypeError(f"backend {name!r} must be callable, not {type(kernel).__name__}")
            self.register_lazy(
                name,
                Ready(kernel),
                checker=checker,
                devices=devices,
                automatic=automatic,
                backward=backward,
                deviations=deviations,
            )
            return kernel

        return add

    def register_lazy(
        self,
        name: str,
        loader: Callable[[], Kernel],
        *,
        checker: Checker | None = None,
        devices: str | Sequence[str] | None = None,
        automatic: bool | None = None,
        backward: bool = True,
        deviations: Mapping[str, str] | None = None,
        compiles_per_shape: bool = False,
    ) -> None:
        """Like `register`, for a kernel that `loader()` imports or builds on first need.

        If the loader raises, the backend is unavailable and the reason is kept.
        `compiles_per_shape` tells checks and timings to give it a budget of shapes.
        """
        _require_name(name)
        for probe, reason in (deviations or {}).items():
            if not isinstance(reason, str) or not reason.strip():
                raise ValueError(f"the deviation of {name!r} on {probe!r} needs a reason")
        if devices is None:
            served = DEVICES_BY_NAME.get(name)
        else:
            served = (devices,) if isinstance(devices, str) else tuple(devices)
        if automatic is None:
            automatic = name not in ON_REQUEST_ONLY
        self._add(
            Backend(
                name, loader, checker, served, automatic, backward, compiles_per_shape, dict(deviations or {})
            )
        )

    def _add(self, backend: Backend) -> None:
        with _lock:
            self._backends = _in_order([*self.backends.values(), backend])

    def _declared_backends(self) -> list[Backend]:
        backends = [Backend(REFERENCE, Ready(self._pytorch_fallback))]
        attribute = self._external_accel_name
        if attribute := attribute() if callable(attribute) else attribute:
            backends.append(ExternalBackend(attribute))
        if type(self)._get_cuda_kernel is not OpsProxy._get_cuda_kernel:
            backends.append(Backend("cuda_inline", self._get_cuda_kernel, devices=("cuda",)))
        return backends

    def _report_fallback(self, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        strict = is_strict_mode()
        if device in self._warned and not strict:
            return
        serving = [b for b in self.backends.values() if b.automatic and not b.wrong_device(device)]
        willing = [b for b in serving if not b.declines(args, kwargs)]
        # Where an installed backend turned the call down, an absent optional package is not the cause.
        lost = [b for b in willing if b.failure and not (b.not_installed and len(willing) < len(serving))]
        if not lost:
            return
        reasons = "; ".join(f"{backend.name}: {backend.failure}" for backend in lost)
        message = f"{self.name} falls back to {REFERENCE} on {device} ({reasons})"
        if strict:
            raise RuntimeError(f"strict mode: {message}")
        with _lock:
            first, self._warned = device not in self._warned, self._warned | {device}
        if first:
            warnings.warn(message, FallbackWarning, stacklevel=4)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Like a function, a module-level op travels by name.
        name = self.__dict__.get("__qualname__")
        if name and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_warned"}

    def __repr__(self) -> str:
        return f"<op {self.name}: {', '.join(self.backends)}>"


class Explanation(dict[str, str]):
    """Backend name -> "chosen" or why not. Prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {answer}" for name, answer in self.items())


def _require_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f'a backend needs a name, as in @op.register("mine"); got {name!r}')
    if name == REFERENCE:
        raise ValueError(f"{REFERENCE!r} is the op's reference and cannot be replaced")


def _in_order(backends: list[Backend]) -> dict[str, Backend]:
    """The default order, then other names as they were registered, then the reference."""

    def rank(name: str) -> int:
        if name in DEFAULT_ORDER:
            return DEFAULT_ORDER.index(name)
        return len(DEFAULT_ORDER) + (name == REFERENCE)

    by_name = {backend.name: backend for backend in backends}
    return {name: by_name[name] for name in sorted(by_name, key=rank)}
