"""Keyword arguments. A factory or examples give them as a dict, and all of opbench sees one flat tuple.

`flattened` puts each value at its parameter's position. `Flat` turns such a tuple back into a call.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import Backend, Kernel
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.signatures import signature_of
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError, describe_error
from opbench.targets.objects import map_held
from opbench.targets.sources import CANDIDATE

SPELLING = "keyword arguments are given as one dict of all the arguments, such as dict(x=x, scale=2.0)"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = Signature([Parameter("args", _VARIADIC[0]), Parameter("kwargs", _VARIADIC[1])])


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def read_call(made: Any, reference: Kernel) -> Call:
    """The call that a factory's result stands for. A dict that the reference takes as it is stays one."""
    if isinstance(made, Call):
        return made
    args = tuple(made) if isinstance(made, (tuple, list)) else (made,)
    as_it_is = Call(args, {})
    if not (readings := _by_keyword(args)):
        return as_it_is
    signature, names = signature_of(reference) or _ANYTHING, argument_names(reference)
    by_name = next((call for call in readings if not _mismatch(signature, call)), None)
    if by_name and made is args[-1] and by_name.kwargs.keys() <= set(names):
        return by_name
    fits = not _mismatch(signature, as_it_is)
    if fits and not by_name and readings[0].kwargs.keys().isdisjoint(names):
        return as_it_is
    problem = _error_of(reference, args) if fits else ""
    if fits and not problem:
        return as_it_is
    if by_name is None:
        raise _unreadable(signature, readings[0], problem)
    return by_name


def require_readable(examples: tuple[Any, ...] | Mapping[str, Any], reference: Kernel) -> None:
    """Raise UsageError if the reference takes these examples in no reading. Runs none of its code."""
    signature = signature_of(reference) or _ANYTHING
    if isinstance(examples, Mapping):
        readings = [Call((), examples)]
    elif readings := _by_keyword(examples):
        readings.append(Call(examples, {}))
    if readings and all(_mismatch(signature, call) for call in readings):
        raise _unreadable(signature, readings[0])


def _by_keyword(args: tuple[Any, ...]) -> list[Call]:
    """Readings of a dict at the end as keywords: as in `(args, kwargs)`, and as in `(x, kwargs)`."""
    if not (args and isinstance(last := args[-1], Mapping) and all(isinstance(key, str) for key in last)):
        return []
    is_pair = len(args) == 2 and type(args[0]) is tuple
    return [*([Call(args[0], last)] if is_pair else []), Call(args[:-1], last)]


def _unreadable(signature: Signature, call: Call, problem: str = "") -> UsageError:
    message = f"{SPELLING}. The reference takes {signature}: {_mismatch(signature, call)}"
    return UsageError(message + (problem and f". With the dict as one argument it raises {problem}"))


def _mismatch(signature: Signature, call: Call) -> str:
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        return str(error)
    return ""


def _error_of(reference: Kernel, args: tuple[Any, ...]) -> str:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            reference(*map_held(torch.clone, args))
    except Exception as error:
        return describe_error(error)
    return ""


@dataclasses.dataclass
class Layout:
    """What the entries of an op's flat tuples are. Each result of its factory sets this."""

    names: list[str]
    by_position: int  # how many lead that the factory gave by position
    omitted: dict[str, Any]  # the defaults that stand in for what the factory left out


def flattened(made: Any, reference: Kernel) -> tuple[Any, ...]:
    """A factory's result as a flat tuple, in the order of the reference's parameters."""
    if isinstance(reference, Flat):
        args, layout = flat_call(read_call(made, reference.function), reference.function)
        vars(reference.layout).update(vars(layout))
        return args
    call = read_call(made, reference)
    return flat_call(call, reference)[0] if call.kwargs else call.args


def flat_call(call: Call, function: Kernel) -> tuple[tuple[Any, ...], Layout]:
    parameters = (signature_of(function) or _ANYTHING).parameters
    names = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
    by_position = len(call.args)
    if takes_any_number(function):
        names += [f"argument {index}" for index in range(len(names), by_position)]
    else:
        by_position = min(by_position, len(names))
    names += [name for name, each in parameters.items() if each.kind is Parameter.KEYWORD_ONLY]
    names += [name for name in call.kwargs if name not in names]
    left = names[len(call.args) : max(map(names.index, call.kwargs), default=-1) + 1]
    omitted = {name: parameters[name].default for name in left if name not in call.kwargs}
    values = omitted | dict(call.kwargs)
    return (*call.args, *(values[name] for name in left)), Layout(names, by_position, omitted)


class Flat:
    """`function`, taking a flat tuple. What the factory named goes by name, where `function` has the name."""

    def __init__(self, function: Kernel, layout: Layout, reference: Kernel) -> None:
        self.function, self.layout, self.__wrapped__ = function, layout, function
        self._own = dict((signature_of(function) or _ANYTHING).parameters)
        self._theirs = dict((signature_of(reference) or _ANYTHING).parameters)
        kinds = [each.kind for each in self._own.values()]
        self._slots = math.inf if Parameter.VAR_POSITIONAL in kinds else sum(map(kinds.count, _POSITIONAL))
        self._takes_any_keyword = Parameter.VAR_KEYWORD in kinds

    @property
    def __signature__(self) -> Signature:
        """The flat tuple's parameters, as far as `function` takes them."""
        parameters = []
        for name in self.layout.names:
            if not name.isidentifier() or not (name in self._own or self._takes_any_keyword):
                break
            default = self._own[name].default if name in self._own else Parameter.empty
            parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
        return Signature(parameters, __validate_parameters__=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.bind(*args)(**kwargs)

    def bind(self, *args: Any) -> Callable[..., Any]:
        """The call, with no Python function left between its caller and `function`."""
        names, omitted = self.layout.names, self.layout.omitted
        given = {
            name: value
            for name, value in zip(names, args, strict=False)
            if name not in omitted or value is not omitted[name]
        }
        renamed = [index + 1 for index, name in enumerate(names) if name in given and self._is_renamed(name)]
        count = max([self.layout.by_position, *(each for each in renamed if each <= self._slots)])
        count = len(args) if len(args) > len(names) else count
        keywords = {name: given[name] for name in names[count:] if name in given}
        return functools.partial(self.function, *args[:count], **keywords)

    def _is_renamed(self, name: str) -> bool:
        """Whether the reference takes it by position, and `function` does not take it by this name."""
        own, theirs = self._own.get(name), self._theirs.get(name)
        lacks_name = own is None or own.kind in (Parameter.POSITIONAL_ONLY, *_VARIADIC)
        return lacks_name and theirs is not None and theirs.kind in _POSITIONAL


def bound(kernel: Kernel, args: Sequence[Any]) -> Callable[[], Any]:
    """The call of `kernel` on a flat tuple, at the least cost."""
    return kernel.bind(*args) if isinstance(kernel, Flat) else functools.partial(kernel, *args)


def names_of(reference: Kernel) -> list[str]:
    """The name of each entry of a flat tuple."""
    return reference.layout.names if isinstance(reference, Flat) else argument_names(reference)


def taking_flat_tuples(proxy: OpsProxy) -> OpsProxy:
    """`proxy`, or a copy whose functions are `Flat` if passing everything by position might not do."""
    reference = proxy._pytorch_fallback
    if isinstance(reference, Flat) or not _needs_names(proxy):
        return proxy
    layout = flat_call(Call((), {}), reference)[1]
    layout.by_position = len(_by_position(_parameters(reference)))

    def flat(function: Any) -> Any:
        return function and Flat(function, layout, reference)

    made = FunctionOp(reference, proxy.spec, proxy.name)
    declared = {name: flat(getattr(proxy.spec, name)) for name in ("flops", "bytes_moved", "bucket")}
    if (rule := proxy.spec.batch_rule) is not None:
        count = layout.by_position
        declared["batch_rule"] = lambda info, dims, *args: flat(functools.partial(rule, info, dims[:count]))(
            *args
        )
    made.spec = dataclasses.replace(proxy.spec, **declared)
    vars(made).update(_pytorch_fallback=flat(reference), explain=flat(proxy.explain))
    made._backends = {name: adapted(backend, flat) for name, backend in proxy.backends.items()}
    return made


def adapted(backend: Backend, adapt: Callable[[Kernel], Kernel]) -> Backend:
    """A copy of `backend`, whose kernel and checker have gone through `adapt`."""
    made = copy.copy(backend)
    made.loader = lambda: adapt(backend.loader())
    made.checker = backend.checker and adapt(backend.checker)
    return made


def _needs_names(proxy: OpsProxy) -> bool:
    theirs = _parameters(proxy._pytorch_fallback)
    if any(each.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD) for each in theirs):
        return True
    # Registration has checked that any other backend takes the reference's order.
    if (candidate := proxy.backends.get(CANDIDATE)) is None:
        return False
    functions = filter(None, [*candidate.origins[:1], candidate.checker])
    return any(_by_position(_parameters(function)) != _by_position(theirs) for function in functions)


def _by_position(parameters: list[Parameter]) -> list[str]:
    return [each.name for each in parameters if each.kind in _POSITIONAL]


def takes_any_number(function: Kernel) -> bool:
    return any(each.kind is Parameter.VAR_POSITIONAL for each in _parameters(function))


def _parameters(function: Kernel) -> list[Parameter]:
    return list((signature_of(function) or _ANYTHING).parameters.values())
