"""The steps of a reference that draw random numbers: watching them, and putting other numbers in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opbench._compat.dispatcher import DispatchMode, named_arguments
from opbench.dispatch import OpsProxy
from opbench.targets.arguments import Arguments
from opbench.targets.cases import Case, value_label
from opbench.validation import state
from opbench.validation.passes import Pass

_BITS = ("bernoulli", "native_dropout")
_UNIFORM = ("rand", "rand_like", "uniform")
_INTEGERS = ("randint", "randint_like")
_EDGE = 2.0**-30  # how near a uniform number comes to the ends of its range


@dataclass(frozen=True)
class Draw:
    name: str
    options: dict[str, Any]  # the step's arguments
    numbers: Tensor

    @property
    def gives_bits(self) -> bool:
        return self.name in _BITS

    @property
    def has_ends(self) -> bool:
        return self.name in _BITS + _UNIFORM + _INTEGERS

    def at_ends(self, mask: Tensor) -> Tensor:
        """The greatest number that it can draw where `mask` is set, and the least elsewhere."""
        if self.gives_bits:
            return mask
        if self.name in _INTEGERS:
            return torch.where(mask, self.options["high"] - 1, self.options.get("low", 0))
        limits = torch.finfo(self.numbers.dtype)
        least, greatest = max(_EDGE, limits.tiny), 1 - max(_EDGE, limits.eps / 2)
        start, end = self.options.get("from", 0.0), self.options.get("to", 1.0)
        return start + (end - start) * (least + (greatest - least) * mask.double())


Drawer = Callable[[int, Draw], Tensor | None]


def drawing(reference: Callable[..., Any], draw: Drawer) -> Callable[..., Any]:
    """`reference`, with `draw(number, step)` asked for each step's numbers. None keeps those drawn."""

    def steered(*args: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH), _Drawing(draw):  # a fused attention would hide its dropout
            return reference(*args)

    return steered


class _Drawing(DispatchMode):
    def __init__(self, draw: Drawer) -> None:
        super().__init__()
        self._draw, self._count = draw, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        name, options = func.overloadpacket.__name__.rstrip("_"), named_arguments(func, args, kwargs)
        numbers = result if isinstance(result, Tensor) else result[name == "native_dropout"]
        if False in (options.get("train"), options.get("training")) or not numbers.numel():
            return result
        other = self._draw(self._count, Draw(name, options, numbers.detach().clone()))
        self._count += 1
        if other is not None and other.shape == numbers.shape:
            numbers.copy_(other)
            if name == "native_dropout":
                result[0].copy_(args[0] * numbers * (1 / (1 - options["p"]) if options["p"] < 1 else 0.0))
        return result


def draws_of(reference: Callable[..., Any], arguments: Arguments) -> list[Draw] | None:
    """What one call draws from torch, which leaves out Python and NumPy. None if it draws nothing at all."""
    seen: list[Draw] = []
    with state.Guard() as guard:
        Pass(drawing(reference, lambda _, draw: seen.append(draw)), arguments.copy())
    return seen if seen or any(map(state.is_random_state, guard.changed)) else None


def is_random_op(proxy: OpsProxy, case: Case) -> bool:
    """Whether the reference draws in this case or one like it: not empty, or in another variant."""
    case = replace(case, shape={name: size for name, size in case.shape.items() if size})
    others = [{name: value_label(value)} for name, values in proxy.spec.variants.items() for value in values]
    for change in [{}, *others]:
        try:
            args = replace(case, variant={**case.variant, **change}).make_inputs(proxy, 0)
            if draws_of(proxy._pytorch_fallback, Arguments.of(proxy, args).map(Tensor.detach)) is not None:
                return True
        except Exception:  # outside the domain
            continue
    return False
