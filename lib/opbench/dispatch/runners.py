"""Descriptors, which name an algorithm, and the lazy runners that build them at most once."""

import json
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opbench.errors import BrokenSource, file_at_fault
from opbench.statuses import Cause, disk_full_or

Kernel = Callable[..., Any]


class NotInstalled(ImportError):
    """An optional package is absent, as opposed to broken."""


@dataclass(frozen=True)
class Descriptor:
    """A backend and a launch configuration. An empty configuration is the backend's default."""

    backend: str
    config: Mapping[str, bool | int | float | str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.backend, str) or not isinstance(self.config, Mapping):
            raise TypeError(f"a descriptor is a backend's name and a mapping, not {self!r}")
        for name, value in self.config.items():
            if not isinstance(name, str) or not (value is None or type(value) in (bool, int, float, str)):
                raise TypeError(
                    f"a launch configuration maps names to numbers, text, flags or None, not {name!r} "
                    f"to {value!r}"
                )
        object.__setattr__(self, "config", dict(sorted(self.config.items())))

    def __hash__(self) -> int:
        return hash((self.backend, *self.config.items()))

    def __str__(self) -> str:
        """Its name as a backend of the op. It holds no comma, which separates names in params."""
        settings = " ".join(f"{name}={value}" for name, value in self.config.items())
        return f"{self.backend}[{settings}]" if settings else self.backend

    def to_json(self) -> str:
        """The descriptor as JSON, which `from_json` reads."""
        return json.dumps({"backend": self.backend, "config": self.config})

    @classmethod
    def from_json(cls, text: str) -> "Descriptor":
        """The descriptor that `to_json` wrote."""
        try:
            return cls(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{text!r} is not a descriptor: {error}") from None


class LazyRunner:
    """Calls `build(**descriptor.config)` on first need, once, however many threads ask."""

    def __init__(self, descriptor: Descriptor, build: Callable[..., Kernel]) -> None:
        self.descriptor = descriptor
        self._build = build
        self._runner: Kernel | None = None
        self.failure: str | None = None
        self.cause = Cause.UNAVAILABLE  # of the failure
        self.not_installed = False
        self.file_at_fault = ""  # by its name, unless the loader gave the reason itself
        self._building = False
        self._lock = threading.RLock()
        _RUNNERS.add(self)

    @classmethod
    def ready(cls, descriptor: Descriptor, runner: Kernel) -> "LazyRunner":
        """Wrap a runner that is already built."""
        if not callable(runner):
            raise TypeError(f"the runner of {descriptor} must be callable, not {type(runner).__name__}")
        lazy = cls(descriptor, Ready(runner))
        lazy._runner = runner
        return lazy

    def get(self) -> Kernel:
        """The runner. If the build failed, now or before, RuntimeError gives the reason."""
        if (runner := self.try_get()) is None:
            raise RuntimeError(f"{self.descriptor} is unavailable: {self.failure}")
        return runner

    def get_if_built(self) -> Kernel | None:
        """The runner if it is built, else None. It neither builds nor waits for a build."""
        return self._runner

    def try_get(self) -> Kernel | None:
        """The runner, or None when the build failed: `failure` then holds the reason."""
        if self._runner is None and self.failure is None:
            with self._lock:
                if self._building:
                    raise RuntimeError(f"building {self.descriptor} needs {self.descriptor} itself")
                if self._runner is None and self.failure is None:
                    self._run_build()
        return self._runner

    def _run_build(self) -> None:
        self._building = True
        try:
            runner = self._build(**self.descriptor.config)
        except KeyboardInterrupt:
            raise
        except NotInstalled as error:
            self.not_installed, self.failure = True, str(error)
        except Unavailable as error:
            self.failure = str(error)
        except BaseException as error:  # a vendor's import may call sys.exit, or raise a Rust panic
            self.failure, self.file_at_fault = f"{type(error).__name__}: {error}", file_at_fault(error)
            is_broken = isinstance(error, (SyntaxError, NameError, BrokenSource))
            self.cause = disk_full_or(Cause.BROKEN_SOURCE if is_broken else Cause.UNAVAILABLE, self.failure)
        else:
            if callable(runner):
                self._runner = runner
            else:
                self.failure = f"its loader returned {runner!r}, not a callable"
        finally:
            self._building = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.descriptor, self._build)

    def __repr__(self) -> str:
        state = "built" if self._runner is not None else f"failed: {self.failure}" if self.failure else "lazy"
        return f"<runner {self.descriptor}, {state}>"


class Unavailable(RuntimeError):
    """A build cannot start on this machine. The message is the whole reason."""


@dataclass(frozen=True)
class Ready:
    """A loader for a kernel that needs no loading. Unlike a lambda, it pickles."""

    kernel: Kernel

    def __call__(self, **config: Any) -> Kernel:
        return self.kernel


_RUNNERS: weakref.WeakSet[LazyRunner] = weakref.WeakSet()


def forget_failures() -> None:
    """Let every build that failed be tried again."""
    for runner in _RUNNERS:
        runner.failure, runner.cause, runner.not_installed = None, Cause.UNAVAILABLE, False
        runner.file_at_fault = ""


def _forget_builds_in_progress() -> None:
    # A thread that was building a kernel during a fork does not exist in the child to release its lock.
    for runner in _RUNNERS:
        runner._lock, runner._building = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_builds_in_progress)
