"""Explains what serves a call under each of PyTorch's transforms."""

from collections.abc import Mapping
from typing import Any

from opbench.dispatch import torch_state
from opbench.dispatch.backend import REFERENCE
from opbench.dispatch.choice import CHOSEN, Explanation, explain
from opbench.dispatch.interface import Op
from opbench.dispatch.torch_library.batching import require_batchable
from opbench.dispatch.torch_library.calls import Call, tensors_of
from opbench.dispatch.torch_library.inference import HiddenInput, NeedsValues
from opbench.dispatch.torch_library.schema import Schema, UnsupportedSchema
from opbench.dispatch.torch_library.selection import operators_of

_NO_RULE = "the op has no batch rule"
_IN_PLACE = "the op changes an argument in place"


def for_each_backend(proxy: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Explanation:
    """`explain`, for a call made under a transform."""
    operators = operators_of(proxy)
    call = operators.bind(args, kwargs)
    if any(t.is_meta for t in call.tensors) or torch_state.fake_mode_of(call.tensors):
        return Explanation(dict.fromkeys(proxy.backends, "nothing runs: the tensors hold no data"))
    try:
        schema = operators.select(call)[0].schema
    except UnsupportedSchema as error:
        return _only_the_reference(proxy, str(error))
    if proxy.spec.batch_rule is None and any(map(torch_state.is_batched, call.tensors)):
        return _only_the_reference(proxy, _NO_RULE)
    if (
        schema.mutates
        and "Grad" in torch_state.func_transforms()
        and any(t.requires_grad for t in call.tensors)
    ):
        return _only_the_reference(proxy, _IN_PLACE)
    with torch_state.unobserved():
        sample = call.with_tensors(map(torch_state.one_sample, call.tensors))
        return explain(proxy, sample.args, sample.kwargs)


def _only_the_reference(proxy: Op, reason: str) -> Explanation:
    answers = Explanation(dict.fromkeys(proxy.backends, f"passed over: {reason}") | {REFERENCE: CHOSEN})
    answers.chosen = REFERENCE
    return answers


def for_each_transform(proxy: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Explanation:
    """Say what would serve this eager call under each transform."""
    operators = operators_of(proxy)
    call, backend = operators.bind(args, kwargs), proxy._choose(args, kwargs).name
    try:
        schema = operators.select(call)[0].schema
    except UnsupportedSchema as error:
        vmap = grad = _reference(error)
    else:
        grad = _reference(_IN_PLACE) if schema.mutates else _with_gradients(proxy, schema, call)
        try:
            require_batchable(schema)
            vmap = f"{backend}, by the batch rule" if proxy.spec.batch_rule else _reference(_NO_RULE)
        except UnsupportedSchema as error:
            vmap = _reference(error)
    compiled, meta = _without_values(proxy, call, backend)
    return Explanation(
        {
            "compile, export": compiled,
            "meta, fake": meta,
            "vmap": vmap,
            "grad": grad,
            "batched or second gradients": _reference("backends have no such backward pass"),
            "jvp, jit.trace": _reference("they cannot see into a backend"),
        }
    )


def _reference(reason: object) -> str:
    return f"{REFERENCE}: {reason}"


def _with_gradients(proxy: Op, schema: Schema, call: Call) -> str:
    """The backend that differentiates every floating-point tensor but the op's constants."""
    named = zip(schema.parameters, call.values, strict=True)
    constants = {id(t) for p, value in named if p.name in proxy.spec.constants for t in tensors_of(value)}
    tensors = [
        t.detach().requires_grad_(t.is_floating_point() and id(t) not in constants) for t in call.tensors
    ]
    call = call.with_tensors(tensors)
    return proxy._choose(call.args, call.kwargs).name


def _without_values(proxy: Op, call: Call, backend: str) -> tuple[str, str]:
    shapes_only = "nothing runs; the reference gives the shapes"
    try:
        if not all(map(torch_state.is_ordinary, call.tensors)):
            operators_of(proxy).select(call)  # which says why not
        operator, _ = operators_of(proxy).for_shapes(call, None)
    except NeedsValues as error:
        return str(error), str(error)
    except HiddenInput as error:
        return f"{backend}, after a graph break: {error}", _reference(error)
    except UnsupportedSchema as error:
        return _reference(error), _reference(error)
    except Exception as error:
        failure = f"its reference fails on tensors that hold no data ({error})"
        return f"{backend}, after a graph break: {failure}", failure
    served = f"{backend}, through torch.ops.{operator.overload}"
    if operator.schema.mutates:
        served += f"; with gradients, {_reference(_IN_PLACE)}"
    return served, shapes_only
