"""Run the reference on stand-ins for a call's tensors, to learn what no annotation tells.

An operator is a pure function of its arguments: a compiler may merge, drop or repeat its calls. So the
rehearsal also looks for randomness and for tensors that the reference takes from elsewhere.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode

from opbench._compat.trees import pytree
from opbench.dispatch import torch_state
from opbench.dispatch.calls import Call, tensors_of
from opbench.dispatch.schema import Schema, UnsupportedSchema, parameters_of_call, results_of_call


class NeedsValues(NotImplementedError):
    """The shapes of the op's results cannot be known without the values of its inputs."""


class HiddenInput(UnsupportedSchema):
    """The reference trains or changes a tensor that is not among its arguments."""


@dataclass(frozen=True)
class Rehearsal:
    schema: Schema
    shapes: str  # the results' dtypes, devices and sizes, which may be symbolic


def rehearse_on_values(reference: Callable[..., Any], call: Call, mutates: Collection[str]) -> Rehearsal:
    """For real tensors. Under vmap, this takes one sample."""
    with torch_state.unobserved():
        samples = call.with_tensors(torch_state.one_sample(tensor).clone() for tensor in call.tensors)
        try:
            return _rehearse(reference, samples, mutates)
        except UnsupportedSchema:
            raise
        except Exception:
            # An executor's own operator has a meta function in place of a reference.
            with contextlib.suppress(Exception):
                return _rehearse(reference, call.with_tensors(t.to("meta") for t in samples.tensors), mutates)
            raise


def rehearse_on_shapes(
    name: str,
    reference: Callable[..., Any],
    call: Call,
    mutates: Collection[str],
    mode: FakeTensorMode | None,
) -> Rehearsal:
    """Raises NeedsValues if the shapes are not enough."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow to import

    with torch_state.unobserved():
        mode = mode or FakeTensorMode()
        layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in call.tensors]
        with mode, torch_state.lenient(mode):
            blanks = [
                torch.empty_strided(*sizes, dtype=dtype, device=device) for *sizes, dtype, device in layouts
            ]
            try:
                return _rehearse(reference, call.with_tensors(blanks), mutates)
            except (DynamicOutputShapeException, NeedsValues):
                cause = "a shape in it depends on the values of its inputs"
            except (DataDependentOutputException, GuardOnDataDependentSymNode):
                cause = "its reference reads the values of its inputs into Python"
    raise NeedsValues(f"{name} is exempt from torch.compile, torch.export and meta tensors: {cause}")


def _rehearse(reference: Callable[..., Any], call: Call, mutates: Collection[str]) -> Rehearsal:
    parameters = list(parameters_of_call(reference, call.args, call.kwargs))
    with _Watch(call.tensors) as watch:
        result = call.run(reference)
    changed: set[int] = set()
    for index, (parameter, value) in enumerate(zip(parameters, call.values, strict=True)):
        tensors = tensors_of(value)
        if tensors and (parameter.name in mutates or any(_memory(t) in watch.written for t in tensors)):
            parameters[index] = replace(parameter, mutated=True)
            changed.update(map(id, tensors))
    results = results_of_call(result, {id(t): i for i, t in enumerate(call.tensors) if id(t) in changed})
    new = results.new(pytree.tree_leaves(result))
    if not all(map(torch_state.is_ordinary, new)):
        raise UnsupportedSchema("it returns a sparse or nested tensor, or a tensor subclass")
    if not _symbols(new) <= _symbols(call.values):
        raise NeedsValues
    shapes = "; ".join(f"{t.dtype} {t.device} {list(t.shape)}" for t in new)
    return Rehearsal(Schema(tuple(parameters), results), shapes)


def _symbols(values: Sequence[Any]) -> set[Any]:
    """The symbols in these numbers and in these tensors' sizes."""
    numbers = [n for v in pytree.tree_leaves(values) for n in (v.shape if isinstance(v, Tensor) else (v,))]
    symbolic = (number for number in numbers if isinstance(number, (torch.SymInt, torch.SymFloat)))
    return {symbol for number in symbolic for symbol in number.node.expr.free_symbols}


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch_state.is_ordinary(tensor) else id(tensor)


class _Watch(TorchDispatchMode):
    """Notes which memory is written. Stops the reference before it draws or changes anything outside."""

    supports_higher_order_operators = True

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.own = {_memory(tensor): tensor for tensor in arguments}  # held, so that no key is reused
        self.written: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would be imported for that

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outside = {_memory(tensor) for tensor in inputs} - self.own.keys()
        if any(t.requires_grad and _memory(t) in outside for t in inputs):
            raise HiddenInput("it uses a tensor that needs a gradient and is not an argument")
        if isinstance(func, torch._ops.OpOverload):
            self._inspect(
                func, dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            )
        result = func(*args, **kwargs)
        for leaf in pytree.tree_leaves(result):
            is_literal = func is torch.ops.aten.lift_fresh.default  # torch.tensor(...) arrives this way
            if isinstance(leaf, Tensor) and (is_literal or _memory(leaf) not in outside):
                self.own[_memory(leaf)] = leaf
        return result

    def _inspect(self, func: Any, given: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, given):
            raise UnsupportedSchema(f"it draws random numbers, in {func}")
        for argument in func._schema.arguments:
            if argument.is_write:
                written = set(map(_memory, tensors_of(given.get(argument.name))))
                if not written <= self.own.keys():
                    raise HiddenInput("it changes a tensor that is not an argument")
                self.written |= written


def _draws(func: Any, given: dict[str, Any]) -> bool:
    """Attention is tagged as random even with no dropout."""
    names = {argument.name for argument in func._schema.arguments}
    return bool(given.get("dropout_p")) if "dropout_p" in names else True
