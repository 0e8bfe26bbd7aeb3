"""Read from a backend's results which indices it chose in one selection of the reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from opbench.validation.answers.selections import Selection
from opbench.validation.passes import GRADIENT, Results

RunWith = Callable[[Tensor], Results]  # the reference's results under a choice

_MOST_RUNS = 128
_MOST_ELEMENTS = 1 << 21  # over all runs


def from_indices(selection: Selection, run: RunWith, results: Results) -> tuple[str, Tensor] | None:
    """The output that holds the indices or a slice of them, in any integer dtype, and the choice in it."""
    noise = torch.rand(selection.order.shape, generator=torch.Generator().manual_seed(0))
    marked = noise.argsort(1)[:, : selection.indices.shape[1]].to(selection.order.device)
    for name, traced in run(marked).items():
        if name not in results or not _holds_integers(traced) or traced.numel() % len(marked):
            continue
        traced, actual = (
            (selection.as_rows(t) if t.ndim == len(selection.shape) else t.reshape(len(marked), -1)).long()
            for t in (traced, results[name])
        )
        size = selection.order.shape[1]
        if traced.min() < 0 or traced.max() >= size:
            continue
        slot_of = marked.new_zeros(size).scatter_(0, marked[0], torch.arange(marked.shape[1]).to(marked))
        slots = slot_of[traced[0]]
        if torch.equal(marked[:, slots], traced) and len(slots.unique()) == len(slots):
            return name, _completed(selection, slots, actual)
        if traced.shape == marked.shape and torch.equal(traced.sort(1).values, marked.sort(1).values):
            in_range = actual.min() >= 0 and actual.max() < size
            return name, selection.by_rank(actual) if in_range else actual
    return None


def _holds_integers(value: object) -> bool:
    if not isinstance(value, Tensor) or not value.numel():
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def _completed(selection: Selection, slots: Tensor, given: Tensor) -> Tensor:
    """The choice that has `given` in these slots, and the best of the rest in the others."""
    choice, order = selection.lowest_first().clone(), selection.order
    free = torch.ones_like(choice[0], dtype=torch.bool).index_fill_(0, slots, False)
    if free.any():
        taken = torch.zeros_like(order).scatter_(1, given.clamp(0, order.shape[1] - 1), 1)
        rest = order.gather(1, taken.gather(1, order).argsort(dim=1, stable=True))
        choice[:, free] = rest[:, : int(free.sum())]
    choice[:, slots] = given
    return choice


def from_effects(selection: Selection, run: RunWith, results: Results) -> Tensor | None:
    """The choice that best explains results shaped like the operand or the indices, if that is cheap.

    Those are masks, gradients and gathered values. Each run rotates every tie by one more place, so that
    each tied element has each rank once. The closest pairs of element and rank are then taken first.
    """
    groups, order, ranks = selection.groups, selection.order, selection.ranks
    if not selection.is_sorted:  # all selected elements may change places
        groups = groups.masked_fill(groups <= groups[:, ranks.shape[1] - 1, None], 0)
    sizes = torch.zeros_like(groups).scatter_add_(1, groups, torch.ones_like(groups)).gather(1, groups)
    selected = torch.zeros_like(groups).scatter_(1, groups.gather(1, ranks), 1).gather(1, groups)
    sizes = sizes.where(selected > 0, 1)
    turns = int(sizes.max())
    if turns > _MOST_RUNS or turns * order.numel() > _MOST_ELEMENTS:
        return None
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    groups = groups.where(sizes > 1, places)
    orders = [order.gather(1, groups + (places - groups + turn) % sizes) for turn in range(turns)]
    costs = torch.stack([_cost(selection, each, run(each.gather(1, ranks)), results) for each in orders])
    if not costs.any():
        return None
    # An element that is not selected fits all ranks past the last alike, so those ranks choose last.
    is_selected = torch.zeros_like(order, dtype=torch.bool).scatter_(1, ranks, True)
    turn, row, rank = ((torch.arange(turns).to(sizes)[:, None, None] < sizes) & (sizes > 1)).nonzero().T
    elements = torch.stack(orders)[turn, row, rank]
    passed_over = torch.zeros_like(costs[0])
    idle = ~is_selected[row, rank]
    passed_over[row[idle], elements[idle]] = costs[turn, row, rank][idle]
    gains = costs[turn, row, rank] - passed_over[row, elements]
    pairs = torch.stack([row, rank, elements], 1)[~idle][gains[~idle].argsort(stable=True)]
    return _assigned(order, pairs.tolist()).gather(1, ranks)


def _assigned(order: Tensor, pairs: list[list[int]]) -> Tensor:
    """`order` with each (row, rank, element) in turn, unless that rank or element is taken."""
    chosen: dict[tuple[int, int], int] = {}
    taken = set()
    for row, rank, element in pairs:
        if (row, rank) not in chosen and (row, element) not in taken:
            chosen[row, rank] = element
            taken.add((row, element))
    rows, ranks = torch.tensor(list(chosen), device=order.device).T
    return order.index_put((rows, ranks), order.new_tensor(list(chosen.values())))


def _cost(selection: Selection, order: Tensor, traced: Results, results: Results) -> Tensor:
    """For each rank, how far the results that its element affects are from the backend's."""
    cost = torch.zeros_like(order, dtype=torch.float64)
    dim, shape = selection.dim, selection.shape
    chosen_shape = (*shape[:dim], selection.ranks.shape[1], *shape[dim + 1 :])
    for name, value in traced.items():
        if not isinstance(value, Tensor) or name not in results or value.shape != results[name].shape:
            continue
        if value.is_complex() or not value.numel():
            continue
        ours, theirs = (t.double().nan_to_num(0.0, 1e30, -1e30) for t in (value, results[name]))
        apart = (ours - theirs).abs() / (ours.abs() + theirs.abs() + 1e-300)
        if value.shape == shape and (name.startswith(GRADIENT) or shape != chosen_shape):
            cost += selection.as_rows(apart).gather(1, order)
        elif value.shape == shape:  # of a sort, which gives it by rank or scatters it back
            cost += torch.minimum(selection.as_rows(apart), selection.as_rows(apart).gather(1, order))
        elif value.shape[: len(shape)] == chosen_shape:
            cost.scatter_add_(
                1, selection.ranks, selection.as_rows(apart.reshape(*chosen_shape, -1).mean(-1))
            )
    return cost
