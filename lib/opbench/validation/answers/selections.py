"""The steps of a reference that promise no order among equal values: top-k, an unstable sort and the like."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opbench._compat.dispatcher import DispatchMode, named_arguments
from opbench.validation.noise import unit_roundoff

_RANKED = ("topk", "sort")
_SINGLE = ("kthvalue", "median", "nanmedian", "mode")


@dataclass(frozen=True)
class Selection:
    """One such step. Its tensors are matrices, whose rows run along the dimension that it selects from.

    A *choice* is a matrix like `indices`. An *order* has all of a row's indices, by rank.
    """

    name: str
    shape: torch.Size  # of its operand
    dim: int
    descending: bool
    is_sorted: bool
    operand: Tensor
    indices: Tensor
    rounding: Tensor | float = 0.0  # how far it may move each element of the operand

    def as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.dim, -1).reshape(len(self.indices), -1)

    def with_rounding(self, usual: "Selection") -> "Selection":
        """This step of the oracle, with the rounding that it shows in the reference's own dtype."""
        if usual.shape != self.shape or not usual.operand.is_floating_point():
            return self
        exact, dtype = self.operand.double(), usual.operand.dtype
        error = (usual.operand.double() - exact).abs().nan_to_num(0.0, 0.0, 0.0)
        if not error.any():
            return self
        roundings = unit_roundoff(dtype) * (16 if dtype.itemsize >= 4 else 2)
        in_row = error.square().mean(1, keepdim=True).sqrt()
        own = exact.abs().nan_to_num(0.0, 0.0, 0.0) * roundings + torch.finfo(torch.float32).tiny
        return replace(self, rounding=2 * error + 4 * in_row + own)

    @cached_property
    def _keys(self) -> Tensor:
        """The first rank has the least key. NaN counts as the largest value, as in torch."""
        keys = self.operand.double().nan_to_num(math.inf, 1e308, -1e308)
        return -keys if self.descending else keys

    @cached_property
    def order(self) -> Tensor:
        return self._keys.argsort(dim=1, stable=True)

    @cached_property
    def ranks(self) -> Tensor:
        """Those that it selects."""
        if self.name in _RANKED:
            return torch.arange(self.indices.shape[1], device=self.indices.device).expand_as(self.indices)
        return self.order.argsort(1).gather(1, self.indices)

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest key that rounding can put at each rank."""
        return (self._keys - self.rounding).sort(1).values, (self._keys + self.rounding).sort(1).values

    @cached_property
    def groups(self) -> Tensor:
        """For each rank, the first rank of its run of tied values."""
        low, high = self._bounds
        starts = torch.ones_like(low, dtype=torch.bool)
        starts[:, 1:] = low[:, 1:] > high[:, :-1]
        return (starts * torch.arange(low.shape[1], device=low.device)).cummax(1).values

    @cached_property
    def largest_tie(self) -> int:
        sizes = torch.zeros_like(self.groups).scatter_add_(1, self.groups, torch.ones_like(self.groups))
        return int(sizes.gather(1, self.groups.gather(1, self.ranks)).max())

    def lowest_first(self) -> Tensor:
        return self.order.gather(1, self.ranks)

    def highest_first(self) -> Tensor:
        flipped = self._keys.flip(1).argsort(dim=1, stable=True)
        return self.order.shape[1] - 1 - flipped.gather(1, self.ranks)

    def shuffled(self, chance: torch.Generator) -> Tensor:
        """A choice that breaks ties at random."""
        noise = torch.rand(self.order.shape, generator=chance, dtype=torch.float64).to(self.order.device)
        choice = self.order.gather(1, (self.groups + noise).argsort(1)).gather(1, self.ranks)
        return choice if self.is_sorted else choice.gather(1, noise[:, : choice.shape[1]].argsort(1))

    def by_rank(self, choice: Tensor) -> Tensor:
        return choice.gather(1, self._keys.gather(1, choice).argsort(dim=1, stable=True))

    def objection(self, choice: Tensor) -> str:
        """Why this is no valid choice, or ""."""
        size = self.order.shape[1]
        if (outside := (choice < 0) | (choice >= size)).any():
            return f"the index {int(choice[outside][0])}, where {self.name} selects from {size} elements"
        ascending = choice.sort(1).values
        if (twice := ascending.diff(dim=1) == 0).any():
            return f"the index {int(ascending[:, 1:][twice][0])} twice in one row of {self.name}"
        choice = choice if self.is_sorted else self.by_rank(choice)
        low, high = (bound.gather(1, self.ranks) for bound in self._bounds)
        too_early = (self._keys - self.rounding).gather(1, choice) > high
        if not (wrong := too_early | ((self._keys + self.rounding).gather(1, choice) < low)).any():
            return ""
        row, slot = wrong.nonzero()[0].tolist()
        got, due = (self.operand[row, each[row, slot]].item() for each in (choice, self.lowest_first()))
        index = int(choice[row, slot])
        return f"the index {index} in row {row}, which selects {got:.8g} where {self.name} selects {due:.8g}"


Chooser = Callable[[int, Selection], Tensor | None]


def choosing(reference: Callable[..., Any], choose: Chooser) -> Callable[..., Any]:
    """`reference`, with `choose(number, selection)` asked for each selection's indices. None keeps them."""

    def steered(*args: Any) -> Any:
        with _Choosing(choose):
            return reference(*args)

    return steered


class _Choosing(DispatchMode):
    """Autograd sits above this mode, so the backward follows the indices that it puts in."""

    def __init__(self, choose: Chooser) -> None:
        super().__init__()
        self._choose, self._count = choose, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name not in _RANKED + _SINGLE or isinstance(result, Tensor):
            return result
        options, operand, (values, indices) = named_arguments(func, args, kwargs), args[0], result
        if options.get("stable") or not operand.ndim or not indices.numel():
            return result
        dim = options["dim"] % operand.ndim
        kept = indices if indices.ndim == operand.ndim else indices.unsqueeze(dim)
        moved = kept.movedim(dim, -1)
        selection = Selection(
            name,
            operand.shape,
            dim,
            descending=options.get("descending", options.get("largest", False)),
            is_sorted=options.get("sorted", True),
            operand=operand.detach().movedim(dim, -1).reshape(-1, operand.shape[dim]).clone(),
            indices=moved.reshape(-1, moved.shape[-1]).clone(),
        )
        choice, self._count = self._choose(self._count, selection), self._count + 1
        if choice is not None and choice.shape == selection.indices.shape:
            moved.copy_(choice.reshape(moved.shape))
            values.copy_(operand.gather(dim, kept).reshape(values.shape))
        return result
