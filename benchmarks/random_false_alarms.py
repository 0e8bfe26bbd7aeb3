"""How often the tests of random ops accuse a sound backend, and how small a fault they find.

A rate of 1e-9 cannot be measured, so each comparison is also made at a rate that can.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opbench.targets.arguments import Arguments
from opbench.validation import state
from opbench.validation.answers import samples
from opbench.validation.answers.distributions import FALSE_ALARMS
from opbench.validation.expected import Judge
from opbench.validation.oracle import Oracle
from opbench.validation.rule import Fault, Rule

Op = Callable[[Tensor], Tensor]
LOOSE = 0.1


def uniform(x: Tensor) -> Tensor:
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(int(torch.randint(2**31, ()))))


def dropout(x: Tensor, p: float = 0.1) -> Tensor:
    return (x.float() * (uniform(x) >= p) / 0.9).to(x.dtype)


def gumbel(x: Tensor, temperature: float = 1.0) -> Tensor:
    return (x.float() / temperature - (-uniform(x).log()).log()).argmax(-1, keepdim=True)


def attention(drop: Op, x: Tensor) -> Tensor:
    h = x.float()
    return (drop((h @ h.T / 64).softmax(-1)) @ h).to(x.dtype)


TORCH_DROPOUT = partial(F.dropout, p=0.1)
SOUND: dict[str, tuple[Op, Op]] = {
    "dropout": (TORCH_DROPOUT, dropout),
    "dropout and norm": tuple(  # type: ignore[dict-item]
        lambda x, drop=drop: F.layer_norm(drop(x) + x, x.shape[1:]) for drop in (TORCH_DROPOUT, dropout)
    ),
    "attention": (partial(attention, TORCH_DROPOUT), partial(attention, dropout)),
    "sampling": (lambda x: torch.multinomial(x.float().softmax(-1), 1), gumbel),
}
FAULTY = {
    **{f"dropout at {p} for 0.1": (TORCH_DROPOUT, partial(dropout, p=p)) for p in (0.11, 0.12)},
    **{f"temperature {t}": (SOUND["sampling"][0], partial(gumbel, temperature=t)) for t in (0.9, 0.8)},
}


def alarms(reference: Op, backend: Op, seed: int, calls: int, rates: list[float]) -> list[bool]:
    dtype = (torch.float32, torch.float16, torch.bfloat16)[seed % 3]
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed)).to(dtype)
    oracle = Oracle(
        reference, Arguments([x], ["x"]), ["x"], lambda outputs: dict.fromkeys(outputs, x.flip(0))
    )
    with state.Guard():
        drawn = samples.collected(
            samples.calls(backend, oracle, calls, seed, gradients=bool(oracle.upstream))
        )
    chance, found = Judge(oracle, Rule(), seed=seed).chance, []
    for rate in rates:  # from the loosest down, since a stricter test finds no more
        try:
            chance.compare(drawn, rate)
        except Fault:
            found.append(True)
        else:
            break
    return found + [False] * (len(rates) - len(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = parser.parse_args().seeds
    for name, (reference, backend) in SOUND.items():
        found = [alarms(reference, backend, seed, 64, [LOOSE, FALSE_ALARMS]) for seed in range(seeds)]
        loose, usual = map(sum, zip(*found, strict=True))
        print(f"{name}: {usual} of {seeds} accused; {loose} with the bound at {LOOSE}", flush=True)
    for name, (reference, backend) in FAULTY.items():
        caught = sum(alarms(reference, backend, seed, 512, [FALSE_ALARMS])[0] for seed in range(6))
        print(f"{name}: {caught} of 6 found", flush=True)


if __name__ == "__main__":
    main()
