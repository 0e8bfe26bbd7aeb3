"""What `inputs=` may be: a factory, an op to borrow one from, or example arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import Kernel
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.signatures import signature_of
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, find_name
from opbench.targets.examples import Examples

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
    if isinstance(inputs, (str, OpsProxy)):
        reference, changes = _borrowed(reference, _lender(inputs))
    elif isinstance(inputs, (Tensor, tuple, list)):
        examples = Examples(inputs)
        changes = {"inputs": examples, "variants": {}, "dtypes": (examples.dtype,)}
    elif not callable(inputs):
        raise UsageError(
            "inputs must be a function (dtype, device, **sizes), an op or its name, "
            f"or a tuple of example arguments; not {type(inputs).__name__}"
        )
    elif inputs is not proxy.spec.inputs:  # the variants belong to the factory that is being replaced
        changes = {"inputs": inputs, "variants": {}}
    copy = FunctionOp(reference, dataclasses.replace(proxy.spec, **changes), name or proxy.name)
    copy._backends = dict(proxy.backends)
    vars(copy)["explain"] = proxy.explain
    return copy


def _lender(given: str | OpsProxy) -> OpsProxy:
    if isinstance(given, str):
        builtins = builtin_ops()
        return builtins[find_name("op to borrow inputs from", given, builtins)]
    if given.spec.inputs is None:
        raise UsageError(f"{given.name} has no input factory to lend")
    return given


def _borrowed(reference: Kernel, lender: OpsProxy) -> tuple[Kernel, dict[str, Any]]:
    """The reference, and the lender's factory and declarations, with arguments matched by position."""
    theirs, own = argument_names(lender._pytorch_fallback), argument_names(reference)
    declared = {option: getattr(lender.spec, option) for option in _NAMING_ARGUMENTS}
    if not own or any(theirs.index(name) >= len(own) for names in declared.values() for name in names):
        reference, own = with_signature(reference, lender._pytorch_fallback), theirs
    renamed = {option: tuple(own[theirs.index(n)] for n in names) for option, names in declared.items()}
    return reference, renamed | {option: getattr(lender.spec, option) for option in _LENT}


def with_signature(function: Kernel, like: Callable[..., Any]) -> Kernel:
    """`function` under the parameters of `like`. It adds no Python call, which would be timed."""
    wrapper = functools.partial(function)
    vars(wrapper).update(__wrapped__=function, __signature__=signature_of(like))
    return wrapper
