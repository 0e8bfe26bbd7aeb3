"""Infers a call's schema and result shapes by running the reference on copies or on fake tensors.

An operator is a pure function of its arguments: a compiler may merge, drop or repeat its calls. So the
run also looks for randomness and for tensors that the reference takes from elsewhere.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opbench._compat import dispatcher
from opbench._compat.trees import pytree
from opbench.dispatch import torch_state
from opbench.dispatch.torch_library.calls import Call, tensors_of
from opbench.dispatch.torch_library.schema import (
    Schema,
    UnsupportedSchema,
    parameters_of_call,
    results_of_call,
)
from opbench.tensors import tensors_in


class NeedsValues(NotImplementedError):
    """The shapes of the op's results cannot be known without the values of its inputs."""


class HiddenInput(UnsupportedSchema):
    """The reference trains or changes a tensor that is not among its arguments."""


@dataclass(frozen=True)
class Inferred:
    schema: Schema
    shapes: str  # the results' dtypes, devices and sizes, which may be symbolic


def infer_from_values(reference: Callable[..., Any], call: Call, mutates: Collection[str]) -> Inferred:
    """Run the reference on copies of real tensors. Under vmap, this takes one sample."""
    with torch_state.unobserved():
        samples = call.with_tensors(torch_state.one_sample(tensor).clone() for tensor in call.tensors)
        try:
            return _infer(reference, samples, mutates)
        except UnsupportedSchema:
            raise
        except Exception:
            # An executor's own operator has a meta function in place of a reference.
            with contextlib.suppress(Exception):
                return _infer(reference, call.with_tensors(t.to("meta") for t in samples.tensors), mutates)
            raise


def is_pure(reference: Callable[..., Any], call: Call) -> bool:
    """Whether the reference can be an operator, which among other things draws no random numbers."""
    try:
        infer_from_values(reference, call, ())
    except UnsupportedSchema:
        return False
    return True


def infer_from_shapes(
    name: str, reference: Callable[..., Any], call: Call, mutates: Collection[str], mode: Any
) -> Inferred:
    """Run the reference on fake tensors of `mode`. Raises NeedsValues if the shapes are not enough."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow to import

    with torch_state.unobserved():
        mode = mode or dispatcher.FakeTensorMode()
        layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in call.tensors]
        with mode, torch_state.lenient(mode):
            blanks = [
                torch.empty_strided(*sizes, dtype=dtype, device=device) for *sizes, dtype, device in layouts
            ]
            try:
                return _infer(reference, call.with_tensors(blanks), mutates)
            except (dispatcher.DynamicOutputShape, NeedsValues):
                cause = "a shape in it depends on the values of its inputs"
            except (dispatcher.DataDependentOutput, GuardOnDataDependentSymNode):
                cause = "its reference reads the values of its inputs into Python"
    raise NeedsValues(f"{name} is exempt from torch.compile, torch.export and meta tensors: {cause}")


def _infer(reference: Callable[..., Any], call: Call, mutates: Collection[str]) -> Inferred:
    parameters = list(parameters_of_call(reference, call.args, call.kwargs))
    with _EffectsMode(call.tensors) as effects:
        result = call.run(reference)
    changed: set[int] = set()
    for index, (parameter, value) in enumerate(zip(parameters, call.values, strict=True)):
        tensors = tensors_of(value)
        if tensors and (parameter.name in mutates or any(_memory(t) in effects.written for t in tensors)):
            parameters[index] = replace(parameter, mutated=True)
            changed.update(map(id, tensors))
    results = results_of_call(result, {id(t): i for i, t in enumerate(call.tensors) if id(t) in changed})
    new = results.new(pytree.tree_leaves(result))
    if not all(map(torch_state.is_ordinary, new)):
        raise UnsupportedSchema("it returns a sparse or nested tensor, or a tensor subclass")
    if not _symbols(new) <= _symbols(call.values):
        raise NeedsValues
    shapes = "; ".join(f"{t.dtype} {t.device} {list(t.shape)}" for t in new)
    return Inferred(Schema(tuple(parameters), results), shapes)


def _symbols(values: Sequence[Any]) -> set[Any]:
    """The symbols in these numbers and in these tensors' sizes."""
    numbers = [n for v in pytree.tree_leaves(values) for n in (v.shape if isinstance(v, Tensor) else (v,))]
    symbolic = (number for number in numbers if isinstance(number, (torch.SymInt, torch.SymFloat)))
    return {symbol for number in symbolic for symbol in number.node.expr.free_symbols}


def _memory(tensor: Tensor) -> int:
    return dispatcher.storage_id(tensor) if torch_state.is_ordinary(tensor) else id(tensor)


class _EffectsMode(dispatcher.DispatchMode):
    """Notes which memory is written. Stops the reference before it draws or changes anything outside."""

    supports_higher_order_operators = True

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.own = {_memory(tensor): tensor for tensor in arguments}  # held, so that no key is reused
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        outside = {_memory(tensor) for tensor in inputs} - self.own.keys()
        if any(t.requires_grad and _memory(t) in outside for t in inputs):
            raise HiddenInput("it uses a tensor that needs a gradient and is not an argument")
        if isinstance(func, dispatcher.OpOverload):
            names = (argument.name for argument in dispatcher.schema_of(func).arguments)
            self._inspect(func, dict(zip(names, args, strict=False)) | kwargs)
        result = func(*args, **kwargs)
        for leaf in pytree.tree_leaves(result):
            is_literal = func is torch.ops.aten.lift_fresh.default  # torch.tensor(...) arrives this way
            if isinstance(leaf, Tensor) and (is_literal or _memory(leaf) not in outside):
                self.own[_memory(leaf)] = leaf
        return result

    def _inspect(self, func: Any, given: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, given):
            raise UnsupportedSchema(f"it draws random numbers, in {func}")
        for argument in dispatcher.schema_of(func).arguments:
            if argument.is_write:
                written = set(map(_memory, tensors_of(given.get(argument.name))))
                if not written <= self.own.keys():
                    raise HiddenInput("it changes a tensor that is not an argument")
                self.written |= written


def _draws(func: Any, given: dict[str, Any]) -> bool:
    """Whether an operator tagged as random draws in this call. Attention does only with dropout."""
    names = {argument.name for argument in dispatcher.schema_of(func).arguments}
    return bool(given.get("dropout_p")) if "dropout_p" in names else True
