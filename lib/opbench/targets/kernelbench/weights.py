"""Give a KernelBench solution the same weights as its problem's model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from opbench._compat.dispatcher import without_modes


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seed the generator and switch tracing modes off, so that like constructors get equal weights."""
    with without_modes(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def build_like(reference: nn.Module, build: Callable[[], nn.Module]) -> nn.Module:
    """A new model, given each weight of `reference` that the seed has not already brought it.

    Weights pair up by name and shape, and what is left over by shape, in order.
    """
    made: list[Tensor] = []
    with seeded():
        with register_module_parameter_registration_hook(lambda module, name, value: made.append(value)):
            model = build()
        own = dict(model.named_parameters())
        # A constructor may make the reference's layer only to keep something derived from it.
        dropped = [value for value in made if not any(value is kept for kept in own.values())]
        wanted = {n: w for n, w in reference.named_parameters() if not _holder(dropped, w)}
        for name in [name for name in wanted if name in own and own[name].shape == wanted[name].shape]:
            own.pop(name).copy_(wanted.pop(name))
        spare, unpaired = list(own.values()), []
        for weight in wanted.values():
            if holders := _holder(spare, weight):
                del spare[holders[0]]
            else:
                unpaired.append(weight)
        for weight in unpaired:
            if places := [index for index, each in enumerate(spare) if each.shape == weight.shape]:
                spare.pop(places[0]).copy_(weight)
        buffers = dict(model.named_buffers())
        for name, buffer in reference.named_buffers():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffers[name].copy_(buffer)
    return model


def _holder(tensors: Sequence[Tensor], weight: Tensor) -> list[int]:
    """The positions of those that hold the values of `weight`."""
    alike = (index for index, each in enumerate(tensors) if each.shape == weight.shape)
    return [index for index in alike if torch.equal(tensors[index].to(weight), weight)]
