"""The base class of `OpsProxy`, by which the modules beneath the proxy know an op."""

from collections.abc import Callable
from typing import Any

from opbench.dispatch.backend import Backend
from opbench.dispatch.spec import OpSpec


class Op:
    """Declares what those modules use of an op. `OpsProxy` defines and documents each member."""

    spec = OpSpec()
    name: Any
    backends: Any
    call_with_backend: Callable[..., Any]
    _pytorch_fallback: Callable[..., Any]
    _dispatch: Callable[..., Any]
    _choose: Callable[..., Backend]
    _in_turn: Callable[..., list[Backend]]
    _table: Callable[..., dict[str, Backend]]
    _replace_backends: Callable[..., list[Backend]]
    _cache: dict[Any, Any]
    _warned: frozenset[str]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
