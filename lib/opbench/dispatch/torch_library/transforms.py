"""Sends a call to its operator under torch.compile, a tracer or a transform, or if tensors hold no data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from opbench._compat import dispatcher
from opbench.dispatch import torch_state
from opbench.dispatch.backend import Declined
from opbench.dispatch.interface import Op
from opbench.dispatch.torch_library import batching
from opbench.dispatch.torch_library.inference import HiddenInput
from opbench.dispatch.torch_library.schema import UnsupportedSchema
from opbench.dispatch.torch_library.selection import note_target, operators_of

F = TypeVar("F", bound=Callable[..., Any])

GRAPH_ATTRIBUTE = "_graph_function_"  # followed by a backend's name
_GRAPH_TYPES = tuple(torch_state.LEAF_TYPES)


def is_transformed(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return (
        torch_state.transform_is_active()
        or torch_state.holds_no_data(args)
        or (bool(kwargs) and torch_state.holds_no_data(kwargs.values()))
    )


class Transforms(Op):
    """The methods of `OpsProxy` that deal with PyTorch's compilers and transforms."""

    @property
    def operator(self) -> Any:
        """The op under `torch.ops`, for `torch.library.opcheck` and the like."""
        try:
            declared = operators_of(self).declared()
        except UnsupportedSchema as error:
            raise UnsupportedSchema(f"{self.name} cannot be an operator: {error}") from None
        if declared is None:
            raise UnsupportedSchema(f"{self.name} has no schema: annotate its reference, or give it inputs=")
        return declared.overload

    def register_batch_rule(self, rule: F) -> F:
        """Decorator that tells `torch.vmap` how to serve a whole batch with one call.

        `rule(info, in_dims, *args)` gets the op's arguments, defaults included, with their batch dimensions
        in view. It returns `(result, out_dims)`. This is the convention of `torch.library.register_vmap`.
        """
        if not callable(rule):
            raise TypeError(f"a batch rule must be callable, not {type(rule).__name__}")
        try:
            if declared := operators_of(self).declared():
                batching.require_batchable(declared.schema)
                batching.require_signature(rule, declared.schema, self.name)
        except UnsupportedSchema as error:
            raise UnsupportedSchema(f"{self.name} cannot have a batch rule: {error}") from None
        self.spec = replace(self.spec, batch_rule=rule)
        for name in [name for name in vars(self) if name.startswith(GRAPH_ATTRIBUTE)]:
            del vars(self)[name]
        return rule

    def _call_transformed(self, /, *args: Any, **kwargs: Any) -> Any:
        proxy, backend = batching.vmapped_op(self)
        return proxy._call_transformed_with(backend, args, kwargs)

    def _call_transformed_with(
        self, backend: str | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        operators = operators_of(self)
        call = replace(operators.bind(args, kwargs), backend=backend)
        try:
            operator, shapes = operators.select(call)
        except UnsupportedSchema as error:
            reason = error
        else:
            return operator(call, shapes)
        if isinstance(reason, HiddenInput) and torch.compiler.is_compiling():
            raise NotImplementedError(f"{self.name} cannot be part of a graph: {reason}")
        return self._call_reference(backend, str(reason), args, kwargs)

    def _call_reference(
        self, backend: str | None, reason: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        if backend is not None:
            raise Declined(f"backend {backend!r} of {self.name} declined: {reason}")
        return self._pytorch_fallback(*args, **kwargs)

    # Dynamo reads the next two methods rather than running them.

    def _call_traced(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_traced_with(None, args, kwargs)

    def _call_traced_with(self, backend: str | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if dispatcher.in_forward_mode():  # a graph enters a dual level without telling Python
            return self._call_reference(backend, "forward-mode autograd cannot see into it", args, kwargs)
        if not _fit_a_graph((*args, *kwargs.values())):
            return self._call_reference(backend, "an argument cannot be part of a graph", args, kwargs)
        # Read as an attribute, so that Dynamo compiles again for another proxy or a new batch rule.
        return getattr(self, self._prepare_graph(backend))(*args, **kwargs)

    @dispatcher.constant_under_dynamo  # Dynamo runs it while tracing
    def _prepare_graph(self, backend: str | None) -> str:
        name = GRAPH_ATTRIBUTE + (backend or "").encode(errors="backslashreplace").hex()
        if name not in vars(self):
            vars(self).setdefault(name, _graph_function(self, backend))
        return name


def _fit_a_graph(values: Any) -> bool:
    for value in values:
        if not (
            _fit_a_graph(value) if type(value) in (list, tuple, torch.Size) else type(value) in _GRAPH_TYPES
        ):
            return False
    return True


def _graph_function(proxy: Op, backend: str | None) -> Callable[..., Any]:
    """Wrap the op as one node of Dynamo's graph, which the next stage traces down to an operator.

    With the operator itself there, AOTAutograd would cache on disk what it traced under the operator's name,
    and serve that after the reference or the batch rule has changed.
    """

    @torch.compiler.disable  # after a graph break, Dynamo would go on into the backend
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return (
                proxy(*args, **kwargs)
                if backend is None
                else proxy.call_with_backend(backend, *args, **kwargs)
            )
        except Exception as error:
            if not torch_state.fake_mode_of([]) or dispatcher.is_dynamo_error(error):
                raise
            # Dynamo breaks the graph on this, and the real call then works or raises its own error.
            raise NotImplementedError(str(error)) from error

    def function(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs)

    function.__name__ = function.__qualname__ = proxy.name if proxy.name.isidentifier() else "op"
    if backend is None:
        note_target(function, proxy)
    return torch.compiler.allow_in_graph(function)
