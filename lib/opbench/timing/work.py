"""A backend on its inputs, as calls that a clock can time."""

import functools
import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import Declined
from opbench.dispatch.backend import Kernel
from opbench.tensors import map_tensors, tensors_in
from opbench.timing.arguments import Arguments
from opbench.timing.clocks import Call

_BATCH_BYTES = 64 << 20


class Inputs:
    """Working copies of arguments that no backend ever sees the original of.

    Backends share one `Inputs` while they behave: equal addresses and alignment make for a fair race.
    """

    def __init__(self, original: Arguments, writable: Collection[int]) -> None:
        self.original = original
        self.writable = frozenset(writable)  # positions of tensors that a call may change
        self.copies = [original.copy()]

    def take(self, count: int) -> list[Arguments]:
        """`count` different copies, with whatever an earlier call wrote put back."""
        for copy in self.copies[:count]:
            copy.overwrite(self.original, self.writable)
        self.copies += [self.original.copy() for _ in range(count - len(self.copies))]
        return self.copies[:count]

    def spoilt(self) -> set[int]:
        """Positions that were changed although they are not writable."""
        return self.copies[0].differences(self.original) - self.writable

    def renew(self) -> None:
        self.copies = [self.original.copy()]

    def refill(self, fresh: Arguments) -> bool:
        """Take on new values. False when they do not fit the same memory, and new tensors were made."""
        self.original = fresh
        in_place = self.copies[0].can_take_values_of(fresh)
        if in_place:
            self.copies[0].overwrite(fresh, range(len(fresh.tensors)))
        else:
            self.renew()
        return in_place


class Forward:
    def __init__(self, kernel: Kernel, inputs: Inputs) -> None:
        self.kernel, self.inputs = kernel, inputs

    @property
    def input_bytes(self) -> int:
        return self.inputs.original.memory_bytes

    def calls(self, count: int, *, rotate: bool = False) -> list[Call]:
        if not (rotate or self.inputs.writable):
            return [self.bind(self.inputs.copies[0])] * count
        # A call that is short although its inputs are large, such as a write to a cache, has to share them.
        copies = count if rotate else min(count, max(1, _BATCH_BYTES // max(self.input_bytes, 1)))
        return list(itertools.islice(itertools.cycle(map(self.bind, self.inputs.take(copies))), count))

    def bind(self, arguments: Arguments) -> Call:
        return functools.partial(self.kernel, *arguments.args)

    def split(self, result: Any) -> tuple[Any, list[Tensor] | None]:
        """A call's result as outputs and gradients."""
        return result, None


class ForwardBackward(Forward):
    def __init__(self, kernel: Kernel, inputs: Inputs, differentiable: Collection[int]) -> None:
        super().__init__(kernel, inputs)
        self.differentiable = differentiable  # positions among the output tensors
        _start_autograd()

    def bind(self, arguments: Arguments) -> Call:
        written = [arguments.tensors[position] for position in self.inputs.writable]
        return functools.partial(self._run, arguments, {id(t) for t in written if t.requires_grad})

    def _run(self, arguments: Arguments, written: set[int]) -> tuple[Any, Any]:
        args = arguments.args
        if written:
            args = map_tensors(lambda t: writable_alias(t) if id(t) in written else t, args)
        outputs = self.kernel(*args)
        tensors = _output_tensors(outputs)
        roots = [tensors[i] for i in self.differentiable if i < len(tensors) and tensors[i].requires_grad]
        if len(roots) < len(self.differentiable):
            raise Declined("it has no backward: an output that should require grad does not")
        return outputs, torch.autograd.grad(roots, arguments.leaves, arguments.upstream, allow_unused=True)

    def split(self, result: Any) -> tuple[Any, list[Tensor] | None]:
        return result[0], list(result[1])


@functools.cache
def _start_autograd() -> None:
    """Its first use imports modules, which would be charged to whichever backend is called first."""
    leaf = torch.ones(1, device="cpu", requires_grad=True)
    torch.autograd.grad(leaf * 2, leaf, leaf.detach())


def _output_tensors(outputs: Any) -> Any:
    """Like `tensors_in`, which takes microseconds that would be timed."""
    if isinstance(outputs, Tensor):
        return (outputs,)
    flat = isinstance(outputs, (tuple, list)) and all(isinstance(output, Tensor) for output in outputs)
    return outputs if flat else tensors_in(outputs)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def writable_alias(leaf: Tensor) -> Tensor:
    """Autograd forbids changing a leaf in place. This may be changed, and costs no copy inside the clock."""
    return _Alias.apply(leaf)
