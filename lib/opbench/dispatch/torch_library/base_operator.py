"""The part of an operator that its autograd and vmap kernels use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch.interface import Op
from opbench.dispatch.torch_library.calls import Call
from opbench.dispatch.torch_library.schema import Schema


class BaseOperator:
    """An op and one schema of it. Runs a call by a backend or by the reference, for its new tensors."""

    backward: Callable[..., list[Tensor]]  # the backward operator; an in-place op has none

    def __init__(self, proxy: Op, schema: Schema) -> None:
        self.proxy, self.schema = proxy, schema

    def by_backend(self, call: Call) -> list[Tensor]:
        if call.backend is None:
            return self._new_tensors(call.run(self.proxy._dispatch))
        return self._new_tensors(call.run(self.proxy.call_with_backend, call.backend))

    def by_reference(self, call: Call) -> list[Tensor]:
        return self._new_tensors(call.run(self.proxy._pytorch_fallback))

    def _new_tensors(self, result: Any) -> list[Tensor]:
        return self.schema.results.new([result] if isinstance(result, Tensor) else pytree.tree_leaves(result))
