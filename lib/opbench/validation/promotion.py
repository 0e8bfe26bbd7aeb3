"""Make a reference compute in float64, even where it asks for float32."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opbench.targets.arguments import is_real
from opbench.validation.rule import OutsideDomain

_CASTS = frozenset(["to", "type", "type_as", "long", "int", "short", "char", "byte"])
_HALVES = {"half": torch.float16, "bfloat16": torch.bfloat16}
_DRAWS = frozenset(
    {"rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "exponential_"}
    | {"bernoulli", "bernoulli_", "multinomial", "gumbel_softmax"}
)


class DrawsRandomNumbers(Exception):
    """In another dtype the reference would draw other numbers, and any backend would look close to it."""


def widen(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128) if dtype == torch.float64 else tensor
    return tensor.to(torch.promote_types(tensor.dtype, dtype)) if is_real(tensor) else tensor


class Promotion(TorchFunctionMode):
    """Requests for float32 become float64, and tensors from outside (a module's weights) are widened.

    A cast to a half or fp8 dtype that the reference spells out is part of the specification, and stays.
    With `halves_kept`, only that many requests for a half dtype stay, and later ones become float64 too.
    """

    def __init__(self, halves_kept: int | None = None, may_draw: bool = False) -> None:
        super().__init__()
        self._may_draw = may_draw
        self.intervened = False
        self.half_requests = 0
        self._halves_kept = halves_kept

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args)
        if name == "view" and any(isinstance(a, torch.dtype) for a in args) and is_real(args[0]):
            raise TypeError("the reference reads the bits of a float")
        if (name in _DRAWS or (kwargs or {}).get("generator")) and not self._may_draw:
            raise DrawsRandomNumbers
        if name == "float" or (name in _HALVES and self._promotes_half()):
            func, self.intervened = Tensor.double, True
        in_place = (
            name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[-2:] != "__")
        )
        promoted = [arg if in_place and i == 0 else self._promote(arg) for i, arg in enumerate(args)]
        options = {key: arg if key == "out" else self._promote(arg) for key, arg in (kwargs or {}).items()}
        result = func(*promoted, **options)
        if name in _CASTS:
            _require_defined_cast(args[0], result)
        return result

    def _promotes_half(self) -> bool:
        """Count one request for a half dtype, and say whether it becomes float64."""
        self.half_requests += 1
        return self._halves_kept is not None and self.half_requests > self._halves_kept

    def _promote(self, value: Any) -> Any:
        is_half = isinstance(value, torch.dtype) and value in _HALVES.values()
        if value is torch.float32 or (is_half and self._promotes_half()):
            self.intervened = True
            return torch.float64
        if isinstance(value, Tensor) and value.dtype != torch.float64 and is_real(value):
            self.intervened = True
            return value.double()
        if type(value) in (list, tuple):
            return type(value)(map(self._promote, value))
        return value


def _require_defined_cast(source: Any, result: Any) -> None:
    if not (isinstance(source, Tensor) and isinstance(result, Tensor) and is_real(source)):
        return
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        return
    limits = torch.iinfo(result.dtype)
    if not ((source > limits.min - 1.0) & (source < limits.max + 1.0)).all():
        raise OutsideDomain("the reference casts a NaN or an out-of-range value to an integer")


@contextlib.contextmanager
def in_float64(halves_kept: int | None = None, *, may_draw: bool = False) -> Iterator[Promotion]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Promotion(halves_kept, may_draw) as promotion:
            yield promotion
    finally:
        torch.set_default_dtype(before)
