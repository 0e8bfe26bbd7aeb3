"""Probes of an op's batch rule: vmap, served by the backend under test, against a loop over the reference."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench._compat.trees import pytree
from opbench.dispatch import Backend, OpsProxy
from opbench.dispatch.decorator import FunctionOp
from opbench.dispatch.runners import Descriptor, Kernel, Ready
from opbench.targets.arguments import Arguments
from opbench.validation.memory import raise_if_out_of_memory
from opbench.validation.rule import OutsideDomain
from opbench.validation.trial import Trial

InDims = Mapping[str, int]  # the batched tensors, and where each has the batch
Flat = Callable[..., list[Tensor]]  # from all of the arguments' tensors to all of the result's

_SIZES = (3, 2)  # of the inner and the outer batch: unequal, so that mixing them up shows
_UNDER_TEST = "under test"


def each_in_dims(trial: Trial) -> None:
    for in_dims in _choices(trial):
        _compare(trial, [in_dims])


def nested(trial: Trial) -> None:
    tensors = trial.draw().tensors
    names = list(tensors)
    levels = [(dict.fromkeys(names, 0), {name: tensors[name].ndim + 1 for name in names})]
    if len(names) > 1:
        first, rest = dict.fromkeys(names[:1], 0), dict.fromkeys(names[1:], 0)
        levels += [(first, rest), (rest, first)] if trial.full else [(first, rest)]
    for inner, outer in levels:
        _compare(trial, [inner, outer])


def _choices(trial: Trial) -> Iterator[InDims]:
    tensors = trial.draw().tensors
    yield dict.fromkeys(tensors, 0)
    for name, tensor in tensors.items():
        yield from ({name: dim} for dim in range(0 if trial.full else tensor.ndim, tensor.ndim + 1))
    if trial.full and len(tensors) > 1:
        yield {name: tensor.ndim for name, tensor in tensors.items()}
        yield from ({other: 0 for other in tensors if other != name} for name in tensors if len(tensors) > 2)


def _compare(trial: Trial, levels: Sequence[InDims]) -> None:
    """Judge the backend under vmap against a loop over the reference. `levels` start innermost."""
    plain, kernel = trial.draw(), trial.kernel
    # vmap cannot write a batch of results into one tensor.
    written = dict.fromkeys(trial.in_place(trial.expect(wanted=[]).oracle), 0)
    levels = [written | dict(level) for level in levels]
    dims = [tuple(level.get(name) for name in plain.tensors) for level in levels]
    served = functools.partial(_serving(trial.proxy, kernel).call_with_backend, _UNDER_TEST)
    described = ", inside a vmap over ".join(
        " and ".join(f"{name} (in_dim {dim})" for name, dim in level.items()) for level in levels
    )
    with trial.attempt(f"under vmap over {described}"):
        batch = _batch(trial, levels, 0)
        judge = trial.expect(
            lambda _: batch, reference=_mapped(_loop, trial.proxy._pytorch_fallback, plain, dims)
        )
        trial.kernel = _mapped(torch.vmap, served, plain, dims)
        try:
            trial.run(judge)
        finally:
            trial.kernel = kernel


@functools.lru_cache(maxsize=1)  # PyTorch keeps each op's operators for good, so make few
def _serving(proxy: OpsProxy, kernel: Kernel) -> OpsProxy:
    """A copy of the op that has this kernel, which may be emulated or the reference, as a backend."""
    copy = FunctionOp(proxy._pytorch_fallback, proxy.spec, f"{proxy.name}_checked")
    copy._add(Backend(Descriptor(_UNDER_TEST), Ready(kernel), joins_defaults=False))
    return copy


def _batch(trial: Trial, levels: Sequence[InDims], first_draw: int) -> Arguments:
    """Batched arguments. Each sample is another draw from the factory, so values stay in their domain."""
    if not levels:
        return trial.draw(first_draw)
    size = _SIZES[len(levels) - 1]
    samples = [
        _batch(trial, levels[:-1], first_draw + i * _SIZES[0] ** (len(levels) - 1)) for i in range(size)
    ]
    try:
        stacks = {n: torch.stack([s.tensors[n] for s in samples], dim) for n, dim in levels[-1].items()}
    except (RuntimeError, KeyError, IndexError) as error:
        raise_if_out_of_memory(error, "the batch of inputs")
        raise OutsideDomain("the factory's tensors cannot be stacked") from None
    return samples[0].replace(stacks)


def _mapped(
    transform: Callable[[Flat, Any], Flat], function: Kernel, plain: Arguments, dims: Sequence[Any]
) -> Kernel:
    """`function` under one `transform` for each level. Results that are not tensors pass around it."""

    def whole(*args: Any) -> Any:
        leaves: list[Any] = []
        structure: Any = None

        def flat(*tensors: Tensor) -> list[Tensor]:
            nonlocal leaves, structure
            result = function(*plain.replace(dict(zip(plain.tensors, tensors, strict=True))).args)
            leaves, structure = pytree.tree_flatten(result)
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        mapped = functools.reduce(transform, dims, flat)
        tensors = iter(mapped(*Arguments(args, plain.parameters).tensors.values()))
        return pytree.tree_unflatten(
            [next(tensors) if isinstance(v, Tensor) else v for v in leaves], structure
        )

    return whole


def _loop(function: Flat, dims: Any) -> Flat:
    def looped(*tensors: Tensor) -> list[Tensor]:
        pairs = list(zip(tensors, dims, strict=True))
        size = next(tensor.shape[dim] for tensor, dim in pairs if dim is not None)
        results = [function(*(t if d is None else t.select(d, i) for t, d in pairs)) for i in range(size)]
        return [torch.stack(parts) for parts in zip(*results, strict=True)]

    return looped
