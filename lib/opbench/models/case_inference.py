"""Find the dtype, dimensions and variant at which an op's input factory gives a call's arguments.

The factory is a black box. Growing one dimension shows which sizes follow it, and that gives guesses.
A guess counts only once the arguments made from it have been compared with the call's.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from opbench.dispatch import OpsProxy
from opbench.errors import describe_error
from opbench.models.signatures import Layout, Leaf, Opaque, Scalar, describe_leaves
from opbench.targets.calls import DoesNotFit, fits, folded, leaves_of, rearranged
from opbench.targets.cases import Case, expand_variants, value_label

_MOST_GUESSES = 64  # for one dtype and variant
_SEEDS = 3
_SMALL = 1 << 22  # elements; above it the meta device is worth the seconds that it takes to start

Leaves = Mapping[str, Leaf]
Sizes = dict[tuple[str, int], int]  # by argument and axis


class NotReproducible(Exception):
    """The input factory cannot give a call's arguments. The message says why."""


class CaseFinder:
    """Infers cases for one op's calls, and caches what its input factory gave."""

    def __init__(self, proxy: OpsProxy) -> None:
        self.proxy, self.defaults = proxy, proxy.spec.dimensions
        self.unseen: set[str] = set()  # dimensions that show in no size, and so stay at their defaults
        self._made: dict[str, Leaves | str] = {}

    def infer(self, wanted: Leaves) -> dict[str, Any]:
        """The entry of `calls` that changes the fewest arguments, without its count and direction."""
        found, reasons = [], []
        for start in self._starts(wanted):
            for case in itertools.islice(self._guesses(start, wanted, {}), _MOST_GUESSES):
                try:
                    found.append((case, _changes(self._leaves(case), wanted)))
                    break
                except NotReproducible as reason:
                    reasons.append(str(reason))
        for case, changes in sorted(found, key=lambda each: _cost(each[1])):
            try:
                # A run draws its inputs from several seeds, on which a factory's sizes may depend.
                if all(self._leaves(case, changes, seed) == wanted for seed in range(_SEEDS)):
                    shape, variant = dict(case.shape), dict(case.variant)
                    return {"dtype": case.dtype, "shape": shape, "variant": variant, "arguments": changes}
            except NotReproducible as reason:
                reasons.insert(0, str(reason))
        raise NotReproducible(
            reasons[0] if reasons else "no dimensions of its input factory give these arguments"
        )

    def _starts(self, wanted: Leaves) -> Iterator[Case]:
        spec = self.proxy.spec
        own = [value_label(dtype) for dtype in spec.dtypes]
        seen = [leaf.dtype for leaf in wanted.values() if isinstance(leaf, Layout)]
        floats = [name for name in seen if getattr(torch, name).is_floating_point]
        dtypes = [name for name in seen if name in own] or [*floats, *own]  # fp8 operands show no dtype
        labels = {name: list(map(value_label, values)) for name, values in spec.variants.items()}
        for dtype, variant in itertools.product(dict.fromkeys(dtypes), expand_variants(labels, None)):
            yield Case(self.proxy.name, dtype, "cpu", self.defaults, variant)

    def _guesses(self, start: Case, wanted: Leaves, fixed: dict[str, int]) -> Iterator[Case]:
        free = [name for name in self.defaults if name not in fixed]
        case = self._accepted(replace(start, shape=self.defaults | fixed), free, fixed)
        if not free or (before := self._sizes(case)) is None:
            yield case
            return
        targets = _sizes_of(wanted, self._leaves(case))
        grown = {name: growth for name in free if (growth := self._grow(case, name, before))}
        guesses: dict[str, set[int]] = {}
        for axis in targets.keys() & before.keys():
            causes = [name for name, (_, after) in grown.items() if after[axis] != before[axis]]
            if len(causes) == 1:
                size, after = grown[name := causes[0]]
                found = _invert((case.shape[name], before[axis]), (size, after[axis]), targets[axis])
                guesses.setdefault(name, set()).update(found)
        if guesses:
            for sizes in itertools.product(*(sorted(each, reverse=True) for each in guesses.values())):
                yield from self._guesses(start, wanted, fixed | dict(zip(guesses, sizes, strict=True)))
        elif coupled := [name for name, (_, after) in grown.items() if after != before]:
            # As in batch * seq: only the product shows, so any factors of it will do.
            for size in dict.fromkeys((self.defaults[coupled[0]], 1)):
                yield from self._guesses(start, wanted, fixed | {coupled[0]: size})
        else:
            self.unseen.update(grown)
            yield case

    def _accepted(self, case: Case, free: list[str], fixed: Mapping[str, int]) -> Case:
        """`case`, with a free dimension moved if the factory wants it to match or divide a fixed one."""
        moves = [{name: size} for name in free for size in (*fixed.values(), 1)]
        moves += [dict.fromkeys(free, size) for size in fixed.values()]
        tries = (replace(case, shape={**case.shape, **move}) for move in ({}, *moves))
        return next((each for each in tries if self._sizes(each) is not None), case)

    def _grow(self, case: Case, name: str, before: Sizes) -> tuple[int, Sizes] | None:
        """Another size of this dimension that the factory accepts, and the sizes that it then gives."""
        now = case.shape[name]
        for size in (2 * now, 3 * now, now + 1, now // 2):
            after = self._sizes(replace(case, shape={**case.shape, name: size})) if size != now else None
            if after is not None and after.keys() == before.keys():
                return size, after
        return None

    def _sizes(self, case: Case) -> Sizes | None:
        with contextlib.suppress(NotReproducible):
            return _sizes_of(made := self._leaves(case), made)
        return None

    def _leaves(self, case: Case, changes: Mapping[str, Any] | None = None, seed: int = 0) -> Leaves:
        if (key := repr((case, changes, seed))) not in self._made:
            is_small = math.prod(max(size, 1) for size in case.shape.values()) <= _SMALL
            for device in ("cpu",) if is_small else ("meta", "cpu"):  # a factory may need real values
                try:
                    args = replace(case, device=device).make_inputs(self.proxy, seed)
                    self._made[key] = describe_leaves(
                        leaves_of(self.proxy, rearranged(self.proxy, args, changes or {}), {})
                    )
                    break
                except DoesNotFit as error:
                    self._made[key] = str(error)
                except Exception as error:
                    self._made[key] = f"its input factory raises {describe_error(error)}"
        if isinstance(made := self._made[key], str):
            raise NotReproducible(made)
        return made


def _sizes_of(leaves: Leaves, like: Leaves) -> Sizes:
    """Every whole number that a dimension may show in, with each tensor in the rank that it has in `like`."""
    sizes: Sizes = {}
    for name, leaf in _expanded(leaves, like).items():
        if isinstance(leaf, Layout) and isinstance(other := like.get(name), Layout):
            sizes |= {(name, axis): size for axis, size in enumerate(folded(leaf.size, len(other.size)))}
        elif isinstance(leaf, Scalar) and type(leaf.value) is int:
            sizes[name, -1] = leaf.value
    return sizes


def _expanded(leaves: Leaves, like: Leaves) -> Leaves:
    """`leaves` with a scalar repeated where `like` has a list, as a stride of 2 stands for (2, 2)."""
    spread: dict[str, Leaf] = {}
    for name, leaf in leaves.items():
        items = [item for item in like if item.startswith(f"{name}[")] if isinstance(leaf, Scalar) else []
        spread |= dict.fromkeys(items or [name], leaf)
    return spread


def _invert(first: tuple[int, int], second: tuple[int, int], target: int) -> set[int]:
    """The dimensions that give `target`, if the size is a line or a power through these two points."""
    (x0, y0), (x1, y1) = first, second
    guesses = {round(x0 + (target - y0) * (x1 - x0) / (y1 - y0))}
    if min(x0, x1, y0, y1, target) > 0 and (power := round(math.log(y1 / y0) / math.log(x1 / x0))) > 1:
        guesses = {round(x0 * (target / y0) ** (1 / power))}
    return {guess for guess in guesses if guess >= 0}


def _changes(made: Leaves, wanted: Leaves) -> dict[str, Any]:
    """The `arguments` of a params file that turn the factory's arguments into the call's."""
    if made.keys() != _expanded(wanted, made).keys():
        raise NotReproducible(f"its input factory gives the arguments {', '.join(made)}")
    changes: dict[str, Any] = {}
    # Tensors that share memory, on either side, are laid out together.
    pairs = [
        (name, leaf.shares) for name, leaf in (*made.items(), *wanted.items()) if isinstance(leaf, Layout)
    ]
    tied = {name for pair in pairs if pair[1] and made != wanted for name in pair}
    for name, leaf in wanted.items():
        is_opaque = isinstance(leaf, Opaque) and leaf.key is None
        if (own := made.get(name)) == leaf and name not in tied and not is_opaque:
            continue
        if isinstance(leaf, Scalar):
            changes[name] = leaf.value
        elif isinstance(leaf, Opaque):
            raise NotReproducible(f"{name} is {leaf}, which a params file cannot hold")
        elif isinstance(own, Layout) and fits(leaf.size, own.size) and _kind(own) == _kind(leaf):
            changes[name] = _layout_change(own, leaf)
        else:
            raise NotReproducible(f"the nearest that its input factory gives is {name}={own}")
    return changes


def _kind(layout: Layout) -> tuple[bool, ...]:
    dtype = getattr(torch, layout.dtype)
    return dtype.is_floating_point, dtype.is_complex, dtype is torch.bool


def _layout_change(own: Layout, wanted: Layout) -> dict[str, Any]:
    change: dict[str, Any] = {
        "dtype": wanted.dtype if wanted.dtype != own.dtype else None,
        "size": list(wanted.size) if wanted.size != own.size else None,
        "stride": None if wanted.is_dense else list(wanted.stride),
        "offset": wanted.offset or None,
        "shares": wanted.shares or None,
    }
    return {key: value for key, value in change.items() if value is not None}


def _cost(changes: Mapping[str, Any]) -> tuple[int, int]:
    """A sort key for changes: those of values and dtypes cost more than those of layout."""
    values = sum(not isinstance(change, Mapping) or "dtype" in change for change in changes.values())
    return values, len(changes)
