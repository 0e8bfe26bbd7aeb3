"""What `inputs=` may be: a factory, an op to borrow one from, or example arguments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import Kernel
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.signatures import signature_of
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, find_name
from opbench.targets import borrowing
from opbench.targets.examples import Examples
from opbench.targets.keywords import takes_any_number
from opbench.targets.sources import CANDIDATE

_NAMING_ARGUMENTS = ("pinned", "constants", "mutates")
_LENT = ("inputs", "variants", "dtypes", "flops", "bytes_moved")


def builtin_ops() -> dict[str, OpsProxy]:
    from opbench import ops

    return {name: getattr(ops, name) for name in ops.__all__}


def is_factory(inputs: Any) -> bool:
    return callable(inputs) and not isinstance(inputs, OpsProxy)


def with_inputs(proxy: OpsProxy, inputs: Any, name: str | None = None) -> OpsProxy:
    """A copy of `proxy` that has these inputs."""
    reference, changes = proxy._pytorch_fallback, dict[str, Any]()
    backends = dict(proxy.backends)
    if isinstance(inputs, (str, OpsProxy)):
        reference, changes = _borrowed(reference, _lender(inputs), name or proxy.name)
        if CANDIDATE in backends:
            backends[CANDIDATE] = borrowing.in_order_of(reference, backends[CANDIDATE])
    elif isinstance(inputs, (Tensor, tuple, list, Mapping)):
        examples = Examples(inputs, reference)
        changes = {"inputs": examples, "variants": {}, "dtypes": (examples.dtype,)}
    elif not callable(inputs):
        raise UsageError(
            "inputs must be a function (dtype, device, **sizes), an op or its name, "
            f"or a tuple or dict of example arguments; not {type(inputs).__name__}"
        )
    elif inputs is not proxy.spec.inputs:  # the variants belong to the factory that is being replaced
        changes = {"inputs": inputs, "variants": {}}
    copy = FunctionOp(reference, dataclasses.replace(proxy.spec, **changes), name or proxy.name)
    copy._backends = backends
    vars(copy)["explain"] = proxy.explain
    return copy


def _lender(given: str | OpsProxy) -> OpsProxy:
    if isinstance(given, str):
        builtins = builtin_ops()
        return builtins[find_name("op to borrow inputs from", given, builtins)]
    if given.spec.inputs is None:
        raise UsageError(f"{given.name} has no input factory to lend")
    return given


def _borrowed(reference: Kernel, lender: OpsProxy, name: str) -> tuple[Kernel, dict[str, Any]]:
    """The reference, and the lender's factory and declarations in the reference's own terms."""
    theirs, own = argument_names(lender._pytorch_fallback), argument_names(reference)
    if not own or (takes_any_number(reference) and not borrowing.is_reordered(own, theirs)):
        reference = with_signature(reference, lender._pytorch_fallback)
    loan = borrowing.Loan(lender._pytorch_fallback, reference, f"{name} cannot borrow {lender.name}'s inputs")
    changes = {option: getattr(lender.spec, option) for option in _LENT}
    for option in _NAMING_ARGUMENTS:
        changes[option] = tuple(
            loan.names[each] for each in getattr(lender.spec, option) if each in loan.names
        )
    if not loan.is_by_position:
        changes["inputs"] = loan.lending(lender.spec.inputs)
        changes |= {option: loan.taking(changes[option]) for option in ("flops", "bytes_moved")}
    return reference, changes


def with_signature(function: Kernel, like: Callable[..., Any]) -> Kernel:
    """`function` under the parameters of `like`. It adds no Python call, which would be timed."""
    wrapper = functools.partial(function)
    vars(wrapper).update(__wrapped__=function, __signature__=signature_of(like))
    return wrapper
