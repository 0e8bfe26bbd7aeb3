"""Many calls of a random op on one input, with the generators running on from call to call."""

import math
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments
from opbench.validation import state
from opbench.validation.oracle import Oracle
from opbench.validation.passes import Pass, Results, detached

PEAK = "the largest magnitude in "
MOST_ELEMENTS = 1 << 15  # of one result: its first and last ones
FEWEST_CALLS = 32

Samples = dict[str, Tensor]  # by result, a matrix with a row for each call

_SEED = re.compile("seed|rng|philox", re.IGNORECASE)


def seed_parameters(arguments: Arguments) -> list[str]:
    """The arguments that decide what the op draws: generators, and integers named like a seed."""

    def is_integer(value: Any) -> bool:
        return type(value) is int or (isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64))

    return [
        name
        for name, value in arguments.by_parameter().items()
        if isinstance(value, torch.Generator) or (_SEED.search(name) and is_integer(value))
    ]


def _with_other_seeds(arguments: Arguments, names: list[str], chance: random.Random) -> Arguments:
    def other(value: Any) -> Any:
        seed = chance.getrandbits(31)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).manual_seed(seed)
        return torch.full_like(value, seed) if isinstance(value, Tensor) else seed

    given = arguments.by_parameter()
    return arguments.with_values({name: other(given[name]) for name in names})


def calls(
    function: Callable[..., Any],
    oracle: Oracle,
    count: int,
    seed: int,
    *,
    gradients: bool,
    seconds: float = math.inf,
) -> Iterator[Results]:
    """The results of `count` calls, or of fewer after `seconds`. The caller must restore the random states.

    Two forwards run before their backwards, as in a model of several layers.
    """
    chance, seeds = random.Random(seed), seed_parameters(oracle.arguments)
    state.seed_generators(chance.getrandbits(32))
    deadline = time.monotonic() + seconds

    def forward() -> Pass:
        given = oracle.arguments.copy()
        given = _with_other_seeds(given, seeds, chance) if seeds else given
        return Pass(function, given, oracle.wanted if gradients else (), oracle.mutated)

    for done in range(0, count, 2):
        if done >= 2 * FEWEST_CALLS and done % 4 == 0 and time.monotonic() > deadline:
            return
        for run in (forward(), forward()):
            results = {n: v.clone() if isinstance(v, Tensor) else v for n, v in detached(run.outputs).items()}
            if gradients:
                results |= run.backward({name: each.clone() for name, each in oracle.upstream.items()})
            yield results


def collected(results: Iterable[Results]) -> Samples:
    """Each result's elements, and under `PEAK` a summary of all of them. NaN counts as infinite there."""
    rows: dict[str, list[Tensor]] = {}
    for each in results:
        for name, value in each.items():
            if isinstance(value, (bool, int, float)):
                value = torch.tensor(value)
            if not isinstance(value, Tensor) or not value.numel():
                continue
            value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value.to_dense()
            flat = value.detach().flatten().double()
            rows.setdefault(PEAK + name, []).append(flat.abs().max()[None])
            if len(flat) > MOST_ELEMENTS:
                flat = torch.cat([flat[: MOST_ELEMENTS // 2], flat[-MOST_ELEMENTS // 2 :]])
            rows.setdefault(name, []).append(flat)
    found = {name: torch.stack(each).cpu() for name, each in rows.items() if len(set(map(len, each))) == 1}
    return {n: t.nan_to_num(math.inf, math.inf) if n.startswith(PEAK) else t for n, t in found.items()}
