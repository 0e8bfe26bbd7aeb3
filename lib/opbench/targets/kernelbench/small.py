"""Scale a problem down for validation. Sizes are tried on the meta device, which allocates nothing."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opbench.targets.kernelbench.resizing import Script
from opbench.tensors import tensors_in

_ELEMENTS = 1 << 17  # in the inputs, the weights and every result of a forward pass
_SURELY_SMALL = 256  # the product of the sizes, of which one may serve twice; meta takes seconds to start
_LEAST_INPUT_SIZE = 4
_LEAST_OTHER_SIZE = 16  # which leaves strides, kernel sizes and the like alone

# How far a try gets. A model whose code reads a tensor's values stops early on the meta device.
_INPUTS, _WEIGHTS, _FORWARD = 1, 2, 3


def find(script: Script, sizes: Mapping[str, int], input_sizes: Collection[str]) -> dict[str, int]:
    best = dict(sizes)
    if math.prod(max(size, 1) for size in best.values()) <= _SURELY_SMALL:
        return best
    least = {name: _LEAST_INPUT_SIZE if name in input_sizes else _LEAST_OTHER_SIZE for name in best}
    # A forward pass at full size can take seconds even here, so first see how far it gets without one.
    guess = _halved(script, best, least, _WEIGHTS)
    return _halved(script, guess if _try(script, guess, _FORWARD)[0] == _FORWARD else best, least, _FORWARD)


def elements(script: Script, sizes: Mapping[str, int]) -> float:
    """Those of a forward pass, or of as much as the meta device can run."""
    counts = (_try(script, sizes, last)[1] for last in (_FORWARD, _WEIGHTS))
    return next(filter(math.isfinite, counts), math.inf)


def _halved(script: Script, sizes: dict[str, int], least: Mapping[str, int], last: int) -> dict[str, int]:
    """Halves the largest size for as long as the reference runs as far as it did, and is still large."""
    stage, elements = _try(script, sizes, last)
    refused: set[tuple[str, ...]] = set()
    while elements > _ELEMENTS:
        names = next((each for each in _halvable(sizes, least) if each not in refused), None)
        if names is None:
            break
        smaller = sizes | {name: sizes[name] // 2 for name in names}
        reached, count = _try(script, smaller, last)
        if reached < stage or (stage == last and count >= elements):
            refused.add(names)
        else:  # a size that had to stay above another may now follow it
            sizes, stage, elements, refused = smaller, reached, count, set()
    return sizes


def _halvable(sizes: Mapping[str, int], least: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    """The largest first. Equal sizes go together first, since they may have to stay equal."""
    for value in sorted(set(sizes.values()), reverse=True):
        names = tuple(name for name, size in sizes.items() if size == value and size // 2 >= least[name])
        yield from filter(None, dict.fromkeys([names, *((name,) for name in names)]))


def _try(script: Script, sizes: Mapping[str, int], last: int) -> tuple[int, float]:
    """The last stage that ran, and the elements made until then."""
    stage = 0
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.device("meta"), _Counting() as mode:
        try:
            names = script.run(sizes)
            inputs = names["get_inputs"]()
            stage = _INPUTS
            model = names["Model"](*names["get_init_inputs"]())
            stage = _WEIGHTS
            if last == _FORWARD:
                model(*inputs)
                stage = _FORWARD
        except Exception:
            # What did not run is not counted, so go on to the smallest sizes.
            return stage, math.inf
    return stage, mode.elements


class _Counting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.elements = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "cpu"):
            return args[0]
        if name in ("item", "tolist") and args[0].is_meta and args[0].numel() < _ELEMENTS:
            return func(torch.zeros_like(args[0], device="cpu"))  # such as a schedule of dropout rates
        if kwargs.get("device") is not None:
            kwargs["device"] = "meta"
        result = func(*args, **kwargs)
        if not name.endswith("_"):  # in place
            self.elements += sum(tensor.numel() for tensor in tensors_in(result))
        return result
