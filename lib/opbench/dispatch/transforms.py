"""Calls made under torch.compile, a tracer or a torch.func transform."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from opbench.dispatch.backend import Backend


def is_transformed(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return torch._C._are_functorch_transforms_active()


class Transforms:
    """The part of a proxy that meets PyTorch's transforms."""

    if TYPE_CHECKING:

        def _choose(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Backend": ...

        def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def _call_traced(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(*args, **kwargs)

    def _call_transformed(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(*args, **kwargs)

    def _call_traced_with(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self._run(self._named(name), args, kwargs)  # type: ignore[attr-defined]

    _call_transformed_with = _call_traced_with

    def _explain_transformed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        from opbench.dispatch import choice

        return choice.explain(self, args, kwargs)  # type: ignore[arg-type]
