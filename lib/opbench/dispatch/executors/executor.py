"""An executor: one backend's name, version and fuel, across all the ops that it implements."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, Unpack

from opbench.dispatch import cache
from opbench.dispatch.backend import NATIVE, REFERENCE, Backend
from opbench.dispatch.interface import Op
from opbench.dispatch.registration import Options, make_backends
from opbench.dispatch.runners import Kernel, Ready

F = TypeVar("F", bound=Kernel)


class Executor:
    """A named set of kernels for several ops. While it is registered, each is a backend of its op.

    Args:
        version: a new one retires what was tuned for the old.
        devices: the default for its implementations.
    """

    _operator_class: ClassVar[Callable[..., Any]]  # set by `own_operator`: a proxy, so above this package

    def __init__(self, name: str, *, version: str = "", devices: str | Sequence[str] | None = None) -> None:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"an executor needs a name, not {name!r}")
        self.name, self.version, self.devices = name, str(version), devices
        self.operators: dict[str, Op] = {}
        self._fuel: int | None = None
        self._attached = False
        self._waiting: dict[int, tuple[Op, list[Backend]]] = {}

    def implement(self, op: Op, **options: Unpack[Options]) -> Callable[[F], F]:
        """Decorator for this executor's kernel for `op`. It takes the options of `op.register`."""
        require_op(op)

        def add(kernel: F) -> F:
            self.implement_lazy(op, Ready(kernel), **options)
            return kernel

        return add

    def implement_lazy(self, op: Op, loader: Callable[..., Kernel], **options: Unpack[Options]) -> None:
        """Like `op.register_lazy`."""
        require_op(op)
        options.setdefault("devices", self.devices)
        if self.name == NATIVE and options.get("automatic") is None:
            options["automatic"] = True  # a program's own executor of this name serves once it is in a list
        backends = make_backends(op, self.name, loader, options)
        for backend in backends:
            backend.joins_defaults = False
        with cache.lock:
            self._waiting[id(op)] = op, backends
            if self._attached:
                self._attach()

    def operator(
        self,
        *,
        meta: Callable[..., Any] | None = None,
        like: Op | None = None,
        name: str | None = None,
        replaces: Any = None,
        **options: Unpack[Options],
    ) -> Callable[[Kernel], Any]:
        """Decorator that makes a new op, which only this executor runs.

        Args:
            meta: takes the op's arguments and returns empty tensors shaped like its results.
            like: in place of `meta`, an op with the same arguments and shapes of results.
            replaces: as in `opbench.op`.
        """
        if (meta is None) == (like is None):
            raise TypeError("describe the operator by exactly one of meta= and like=")
        if like is not None:
            require_op(like)

        def add(kernel: Kernel) -> Any:
            proxy = Executor._operator_class(self.name, kernel, name, meta, like, replaces)
            self.implement(proxy, **options)(kernel)
            self.operators[proxy.name] = proxy
            return proxy

        return add

    @property
    def ops(self) -> list[Any]:
        """The ops that it implements."""
        return self._implemented()

    def _implemented(self) -> list[Op]:
        if not self._attached:
            return [op for op, _ in self._waiting.values()]
        return [op for op in cache.live_proxies() if self.name in op._table()]

    @property
    def fuel(self) -> int | None:
        """How many more calls it may serve or nodes it may rewrite. None is unlimited."""
        return self._fuel

    @fuel.setter
    def fuel(self, fuel: int | None) -> None:
        if fuel is not None and (type(fuel) is not int or fuel < 0):
            raise ValueError(f"fuel is a count from 0 up, or None for unlimited; got {fuel!r}")
        if fuel is not None and self.name == REFERENCE:
            raise ValueError(f"{REFERENCE!r} substitutes nothing, so it takes no fuel")
        with cache.lock:
            self._fuel = fuel
        cache.forget_all()

    def _spend(self) -> bool:
        """Take one unit of fuel. False if there is none."""
        with cache.lock:
            if not self._fuel:
                return self._fuel is None
            self._fuel -= 1
            return True

    def _attach(self) -> None:
        """Add its implementations to their ops."""
        with cache.lock:
            self._attached = True
            while self._waiting:
                op, backends = self._waiting.pop(next(iter(self._waiting)))
                op._replace_backends(self.name, backends)

    def _detach(self) -> None:
        with cache.lock:
            self._waiting = {id(op): (op, op._replace_backends(self.name, [])) for op in self._implemented()}
            self._attached = False

    def __repr__(self) -> str:
        names = ", ".join(op.name for op in self.ops) or "no ops"
        return f"<executor {f'{self.name} {self.version}'.strip()}: {names}>"


def require_op(op: object) -> None:
    if not isinstance(op, Op):
        raise TypeError(f"{op!r} is not an op; make one of a function with opbench.op")
