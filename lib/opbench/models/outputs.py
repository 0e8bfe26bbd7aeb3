"""Compare a model's output with the expected one, by relative error."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.targets.arguments import same_bits
from opbench.validation.passes import named_leaves

Values = dict[str, Tensor]

_SMALLEST_MASK = 9e3  # models mask with -1e4, -1e9 or the dtype's minimum


def values_of(output: Any) -> Values:
    """Copies of an output's tensors and numbers, by name. Other leaves, such as a cache, are left out."""
    return {
        name + pytree.keystr(path): torch.as_tensor(leaf).detach().clone().to_dense()
        for name, part in named_leaves(output).items()
        for path, leaf in pytree.tree_flatten_with_path(part)[0]
        if isinstance(leaf, (Tensor, int, float))
    }


def compare(found: Values, wanted: Values, limit: float) -> tuple[bool, str]:
    """Whether any value is beyond `limit`, and a description of the worst one."""
    if found.keys() != wanted.keys():
        return True, f"the model returns {len(found)} values, and not the {len(wanted)} expected"
    peaks = [_peak(value[value.abs() < _SMALLEST_MASK]) for value in wanted.values() if _is_inexact(value)]
    usual = statistics.median_low(peaks) if peaks else 0.0
    errors = {name: _relative_error(found[name], value, usual, limit) for name, value in wanted.items()}
    worst = max(errors, key=errors.__getitem__)
    words = f"in {worst}, the relative error is {errors[worst]:.2g}, against a tolerance of {limit:.2g}"
    return errors[worst] > limit, words


def _is_inexact(value: Tensor) -> bool:
    return (value.is_floating_point() and value.element_size() > 1) or value.is_complex()


def _peak(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def _relative_error(found: Tensor, wanted: Tensor, usual: float, limit: float) -> float:
    """The larger of the RMS error over the RMS, and the largest error over the largest value."""
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return math.inf
    if not _is_inexact(wanted):
        return 0.0 if same_bits(found, wanted) else math.inf
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    found, wanted = found.to(wide), wanted.to(wide)
    finite = wanted.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return math.inf
    wanted, difference = wanted[finite], (found - wanted)[finite]
    if not difference.any():
        return 0.0
    # A mask's entries are the same in every run, and would hide any error in the rest.
    wanted = wanted[wanted.abs() < max(_SMALLEST_MASK, 100 * _peak(wanted[difference != 0]))]
    if _peak(wanted) < limit * usual:  # zero but for rounding, as a key bias's gradient is
        return _peak(difference) / usual
    return float(max(difference.norm() / wanted.norm(), difference.abs().max() / wanted.abs().max()))
