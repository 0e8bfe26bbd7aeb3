"""A module's parameters and buffers: telling values for them, and their places in another module."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from opbench._compat.dispatcher import without_modes
from opbench.targets.arguments import is_real

COUNTER = "num_batches_tracked"


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seed the generator and switch tracing modes off, so that like constructors get equal weights."""
    with without_modes(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def weights_of(module: nn.Module, *, aliases: bool = False) -> dict[str, Tensor]:
    """Its parameters, then its buffers. With `aliases`, a tied weight comes under each of its names."""
    once = not aliases
    return dict(
        [*module.named_parameters(remove_duplicate=once), *module.named_buffers(remove_duplicate=once)]
    )


def telling_values(module: nn.Module) -> dict[str, Tensor]:
    """Random values for each weight that holds one number throughout, as a norm's do. Signs are kept.

    Among buffers that means only stored ones and zeros, such as running statistics. The rest are constants.
    """
    generator, stored, values = torch.Generator().manual_seed(0), module.state_dict().keys(), {}
    parameters = dict(module.named_parameters())
    for name, weight in weights_of(module).items():
        if weight.is_meta or weight.layout != torch.strided or not (is_real(weight) and weight.numel()):
            continue
        low, high = map(float, weight.detach().aminmax())
        is_statistic = name in stored and weight.numel() > 1 and low in (0, 1)
        if low == high and (name in parameters or is_statistic):
            noise = torch.rand(weight.shape, generator=generator, device="cpu") - 0.5
            fan_in = weight[0].numel() if weight.ndim > 1 else 1
            values[name] = (low * (1 + noise) if low else noise / fan_in**0.5).to(weight.detach())
    return values


def holds(own: Tensor, weight: Tensor) -> bool:
    """Whether `own` has the values of `weight`, in the same order."""
    return fits(own, weight) and torch.equal(own.flatten(), weight.to(own).flatten())


def fits(own: Tensor, weight: Tensor) -> bool:
    """Whether the two differ in shape by axes of size 1 at most, and are both integers or both not."""
    sizes = [[size for size in tensor.shape if size != 1] for tensor in (own, weight)]
    return sizes[0] == sizes[1] and own.is_floating_point() == weight.is_floating_point()


def is_transpose(own: Tensor, weight: Tensor) -> bool:
    return weight.ndim == own.ndim == 2 and not holds(own, weight) and holds(own, weight.t())


def pair_up(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of `own` that stands for one of the reference's `weights`, that one's name.

    They pair by name, then by value, then by the name's last part, then by shape. Among equals the one
    that is named after the layer wins, as `norm1_gain` is after `norm1.weight`, and else the first.
    """

    def has_values(mine: str, theirs: str) -> bool:
        return holds(own[mine], weights[theirs]) or is_transpose(own[mine], weights[theirs])

    def has_shape(mine: str, theirs: str) -> bool:
        return fits(own[mine], weights[theirs])

    def are_parameters(mine: str, theirs: str) -> bool:
        return isinstance(own[mine], nn.Parameter) and isinstance(weights[theirs], nn.Parameter)

    def are_alike(mine: str, theirs: str) -> bool:
        return isinstance(own[mine], nn.Parameter) == isinstance(weights[theirs], nn.Parameter)

    rules: list[Callable[[str, str], bool]] = [
        lambda a, b: are_alike(a, b) and has_values(a, b),
        has_values,
        lambda a, b: a.rpartition(".")[2] == b.rpartition(".")[2] and has_shape(a, b),
        lambda a, b: are_parameters(a, b) and has_shape(a, b),
    ]
    pairs = {
        name: name for name in own if name in weights and (has_shape(name, name) or has_values(name, name))
    }
    taken = {id(weights[name]) for name in pairs}  # a tied weight chooses once
    for rule, theirs in itertools.product(rules, weights):
        if id(weights[theirs]) in taken:
            continue
        if spare := [mine for mine in own if mine not in pairs and rule(mine, theirs)]:
            layer = _words(theirs.rpartition(".")[0])
            pairs[max(spare, key=lambda mine: len(layer & _words(mine)))] = theirs
            taken.add(id(weights[theirs]))
    return pairs


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))
