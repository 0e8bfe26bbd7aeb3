"""A backend on its inputs, as calls that a clock can time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from opbench.dispatch.backend import Kernel
from opbench.targets.arguments import Arguments
from opbench.targets.keywords import bound
from opbench.targets.objects import held_tensors, map_held
from opbench.tensors import memory_bytes
from opbench.timing.clocks import Thunk
from opbench.validation.rule import NoBackward

BATCH_BYTES = 64 << 20  # of the copies of inputs, or of the outputs, that one batch may hold


class Inputs:
    """Working copies of a case's arguments, whose last one is the list of upstream gradients.

    Backends share one `Inputs` while none changes it, so that all get the same addresses and alignment.
    """

    def __init__(self, original: Arguments, writable: Collection[str]) -> None:
        self.original = original  # which no backend sees
        self.writable = frozenset(writable)  # the tensors and other state that a call may change
        self.has_state = (
            not self.writable.isdisjoint(original.state()) or self.writable - original.tensors.keys()
        )
        self.bytes = memory_bytes(original.tensors.values())
        self.renew()

    def take(self, count: int) -> list[Arguments]:
        """`count` different copies, with whatever an earlier call wrote put back."""
        for copy in self.copies[:count] if self.writable else ():
            copy.overwrite(self.original, self.writable & copy.tensors.keys())
        if self.has_state:
            self.copies[:count] = [copy.replace({}) for copy in self.copies[:count]]
        self.copies += [copy_for_autograd(self.original) for _ in range(count - len(self.copies))]
        return self.copies[:count]

    def changed(self) -> set[str]:
        """The tensors that were changed although they are not writable."""
        return self.copies[0].differences(self.original) - self.writable

    def renew(self) -> None:
        self.copies = [copy_for_autograd(self.original)]

    @contextlib.contextmanager
    def holding(self, values: Arguments) -> Iterator[bool]:
        """Hold other values meanwhile. Yields whether they fit the same memory, or are new tensors."""
        usual, copies = self.original, self.copies
        in_place = values is usual or usual.can_take_values_of(values)
        if in_place:
            self._fill(values)
        else:
            self.original = values
            self.renew()
        try:
            yield in_place
        finally:
            if in_place:
                self._fill(usual)
            else:
                self.original, self.copies = usual, copies

    def _fill(self, values: Arguments) -> None:
        for copy in self.copies if values is not self.original else ():
            copy.overwrite(values, values.tensors)
        self.original = values


def copy_for_autograd(arguments: Arguments) -> Arguments:
    """A copy whose tensors require grad where the original's do."""
    copy = arguments.copy()
    for name, tensor in copy.tensors.items():
        tensor.requires_grad_(arguments.tensors[name].requires_grad)
    return copy


class Forward:
    """Calls of a kernel. Every backend, the reference included, is called through this."""

    def __init__(self, kernel: Kernel, inputs: Inputs) -> None:
        self.kernel, self.inputs = kernel, inputs
        self.change_values: Callable[[Arguments], None] | None = None  # runs before each batch
        self._results: list[tuple[Any, Arguments]] | None = None

    @property
    def input_bytes(self) -> int:
        return self.inputs.bytes

    def calls(self, count: int, *, rotate: bool = False) -> list[Thunk]:
        if rotate:
            return [self.bind(arguments) for arguments in self.inputs.take(count)]
        # A call that is short although its inputs are large, such as a write to a cache, has to share them.
        copies = self.inputs.take(
            min(count, max(1, BATCH_BYTES // max(self.input_bytes, 1))) if self.inputs.writable else 1
        )
        if self.inputs.has_state and self._results is None:  # or a cache would grow from call to call
            copies += [copies[index % len(copies)].replace({}) for index in range(len(copies), count)]
        calls = [self.bind(arguments) for arguments in copies]
        if self._results is None:
            if self.change_values:
                self.change_values(copies[0])
            return list(itertools.islice(itertools.cycle(calls), count))
        self._results.clear()
        pairs = [*zip(calls, copies, strict=True)]
        pairs *= 1 if self.inputs.writable else count  # a second write could not be judged
        # No Python function stands between the clock and the kernel, as none does in a timed call.
        results = [zip(itertools.starmap(call, [()]), [each], strict=True) for call, each in pairs]
        return [functools.partial(self._results.extend, result) for result in results]

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[tuple[Any, Arguments]]]:
        """Keep the result and the arguments of every call of the last batch."""
        self._results = []
        try:
            yield self._results
        finally:
            self._results = None

    def bind(self, arguments: Arguments) -> Thunk:
        return bound(self.kernel, arguments.args[:-1])

    def split(self, result: Any) -> tuple[Any, list[Tensor] | None]:
        """A call's result as outputs and gradients."""
        return result, None


class ForwardBackward(Forward):
    def __init__(self, kernel: Kernel, inputs: Inputs, differentiable: Collection[int]) -> None:
        super().__init__(kernel, inputs)
        self.differentiable = differentiable  # positions among the output tensors
        _start_autograd()

    def bind(self, arguments: Arguments) -> Thunk:
        leaves = {name: tensor for name, tensor in arguments.tensors.items() if tensor.requires_grad}
        written = {id(leaves[name]) for name in self.inputs.writable & leaves.keys()}
        if written and self.inputs.has_state:  # these objects serve one call, and are read after it
            arguments.args = arguments.map(writable_alias, self.inputs.writable & leaves.keys()).args
            written = set()
        args, upstream = arguments.args[:-1], arguments.args[-1]
        call = functools.partial(self._on_aliases, args, written) if written else bound(self.kernel, args)
        return functools.partial(self._run, call, upstream, [*leaves.values()])

    def _on_aliases(self, args: Any, written: set[int]) -> Any:
        return self.kernel(*map_held(lambda t: writable_alias(t) if id(t) in written else t, args))

    def _run(self, call: Thunk, upstream: list[Tensor], leaves: list[Tensor]) -> Any:
        outputs = call()
        tensors = _output_tensors(outputs)
        roots = [tensors[i] for i in self.differentiable if i < len(tensors) and tensors[i].requires_grad]
        if len(roots) < len(self.differentiable):
            raise NoBackward("it has no backward: an output that should require grad does not")
        return outputs, torch.autograd.grad(roots, leaves, upstream, allow_unused=True)

    def split(self, result: Any) -> tuple[Any, list[Tensor] | None]:
        return result[0], list(result[1])


@functools.cache
def _start_autograd() -> None:
    """Use autograd once. It imports modules, which would be charged to the first backend."""
    leaf = torch.ones(1, device="cpu", requires_grad=True)
    torch.autograd.grad(leaf * 2, leaf, leaf.detach())


def _output_tensors(outputs: Any) -> Any:
    """Like `held_tensors`, which takes microseconds that would be timed."""
    if isinstance(outputs, Tensor):
        return (outputs,)
    flat = isinstance(outputs, (tuple, list)) and all(isinstance(output, Tensor) for output in outputs)
    return outputs if flat else held_tensors(outputs)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def writable_alias(leaf: Tensor) -> Tensor:
    """An alias of a leaf that may be changed in place, which autograd forbids for the leaf itself."""
    return _Alias.apply(leaf)
