"""Match the parameters of an op that lends its input factory with those of the function that borrows it."""

import functools
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from opbench.dispatch.backend import Backend, Kernel
from opbench.dispatch.signatures import signature_of
from opbench.dispatch.spec import argument_names
from opbench.errors import UsageError
from opbench.targets.keywords import Call, adapted, flat_call, flattened, takes_any_number

_MEND = "Use the same names, or give it inputs of its own: a function (dtype, device, **sizes)"


class Loan:
    """`names` maps the lender's parameters to the borrower's. Raises UsageError, after `what`, if unsure.

    Equal names pair up. The rest go by position if no name has moved, and else must abbreviate one another.
    """

    def __init__(self, lender: Kernel, borrower: Kernel, what: str) -> None:
        self._lender, self._borrower, self._what = lender, borrower, what
        self._theirs, self._own = _defaults(lender), _defaults(borrower)
        self.names = _match(list(self._theirs), self._own)
        required = [name for name, default in self._own.items() if default is Parameter.empty]
        unfilled = [name for name in required if name not in self.names.values()]
        unplaced = [
            n for n, default in self._theirs.items() if default is Parameter.empty and n not in self.names
        ]
        if unfilled or (unplaced and not takes_any_number(borrower)):
            problem = f"nothing stands for {unfilled[0]!r}" if unfilled else f"it has no {unplaced[0]!r}"
            raise UsageError(self._refusal(problem))
        in_order = list(zip(self._theirs, self._own, strict=False))
        has_room = len(self._own) >= len(self._theirs) or takes_any_number(borrower)
        self.is_by_position = self.names == dict(in_order) and has_room

    def _refusal(self, problem: str) -> str:
        own, theirs = ", ".join(self._own), ", ".join(self._theirs)
        return f"{self._what}: it takes ({own}) for ({theirs}), and {problem}. {_MEND}"

    def call_for(self, args: Sequence[Any]) -> Call:
        """The borrower's call for the lender's flat tuple."""
        given = dict(zip(self._theirs, args, strict=False))
        for name, value in given.items():
            default = self._theirs[name]
            if name not in self.names and not (type(value) is type(default) and value == default):
                raise UsageError(self._refusal(f"it has no {name!r}, which the factory sets"))
        values = {own: given.get(name, self._theirs[name]) for name, own in self.names.items()}
        wanted = {self.names[name] for name in given if name in self.names}
        return Call((), {k: v for k, v in values.items() if k in wanted or self._own[k] is Parameter.empty})

    def lending(self, factory: Any) -> Callable[..., Call]:
        """`factory`, making the borrower's arguments."""

        @functools.wraps(factory, assigned=(), updated=())
        def inputs(*args: Any, **sizes: Any) -> Call:
            return self.call_for(flattened(factory(*args, **sizes), self._lender))

        return inputs

    def taking(self, function: Any) -> Any:
        """A function of the lender's arguments, such as its `flops`, as one of the borrower's."""

        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(self._own, args, strict=False)) | kwargs
            values = {name: given[own] for name, own in self.names.items() if own in given}
            return function(*flat_call(Call((), values), self._lender)[0])

        return function and call


def is_reordered(own: list[str], theirs: list[str]) -> bool:
    return any(theirs.index(name) != position for position, name in enumerate(own) if name in theirs)


def in_order_of(reference: Kernel, candidate: Backend) -> Backend:
    """The candidate, taking the reference's arguments by name if it has their names in another order."""
    theirs, own = argument_names(reference), argument_names(candidate.origins[0])
    if not is_reordered(own, theirs):
        return candidate
    loan = Loan(reference, candidate.origins[0], "the candidate cannot take the reference's arguments")

    def reordered(function: Kernel) -> Kernel:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(**loan.call_for(flat_call(Call(args, kwargs), reference)[0]).kwargs)

        vars(call).update(__wrapped__=function, __signature__=signature_of(reference))
        return call

    made = adapted(candidate, reordered)
    made.checker, made.origins = candidate.checker, (reordered(candidate.origins[0]), *candidate.origins[1:])
    return made


def _defaults(function: Kernel) -> dict[str, Any]:
    signature = signature_of(function)
    return {name: signature.parameters[name].default for name in argument_names(function) if signature}


def _match(theirs: list[str], defaults: dict[str, Any]) -> dict[str, str]:
    own = list(defaults)
    pairs = {name: name for name in theirs if name in own}
    left, spare = ([name for name in names if name not in pairs] for names in (theirs, own))
    alike = [(a, b) for a in left for b in spare if _abbreviates(a, b) or _abbreviates(b, a)]
    sure = {a: b for a, b in alike if sum(a == c or b == d for c, d in alike) == 1}
    by_name = pairs | sure
    left = [name for name in left if name not in by_name]
    spare = [name for name in spare if name not in by_name.values() and defaults[name] is Parameter.empty]
    by_name |= {left[0]: spare[0]} if len(left) == len(spare) == 1 else {}
    # A letter or two, as in `w` or `c`, shows that a name has moved only if all the others then pair up.
    is_whole = len(by_name) == len(theirs)
    telling = pairs | {a: b for a, b in sure.items() if is_whole or min(len(a), len(b)) > 2}
    is_in_place = all(theirs.index(a) == own.index(b) for a, b in telling.items())
    return dict(zip(theirs, own, strict=False)) if is_in_place else by_name


def _abbreviates(short: str, name: str) -> bool:
    """As `win` and `merge_size` do `window_size` and `spatial_merge_size`."""
    return f"_{short.lower()}" in f"_{name.lower()}"
