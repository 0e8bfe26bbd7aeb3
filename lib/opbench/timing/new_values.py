"""Input values that no call has seen, written in place between two calls."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments
from opbench.tensors import is_dense, storage_words
from opbench.timing.clocks import Thunk
from opbench.timing.reference import NotTimed, ReferenceRun, make_inputs
from opbench.timing.work import Forward

Values = Mapping[str, Tensor]

_ELEMENTS = 8


class NewValues:
    """Changes the first few elements of each floating-point input, which takes only microseconds.

    They move between the factory's two draws, so they keep their range and structural constants stay.
    An op without such inputs gets whole new draws.
    """

    def __init__(self, first: ReferenceRun, second: ReferenceRun, seed: int) -> None:
        self._run, self._seeds = first, itertools.count(seed + 2)
        self._generator = torch.Generator().manual_seed(seed)
        tensors, others = first.arguments.tensors, second.arguments.tensors
        usable = [name for name, tensor in tensors.items() if is_dense(tensor) and tensor.numel()]
        reals = [name for name in first.arguments.reals(first.proxy.spec.pinned) if name in usable]
        self._part: Callable[[Tensor], Tensor] = _first_elements if reals else storage_words
        self.usual = {name: self._part(tensors[name]) for name in reals or usable}
        self._other = {
            name: _first_elements(others[name])
            for name in reals
            if name in others and others[name].shape == tensors[name].shape
        }
        if all(torch.equal(other, self.usual[name]) for name, other in self._other.items()):
            self._other = {name: self.usual[name] / 2 for name in reals}  # the factory ignores the seed

    def draw(self) -> Values:
        if not self._other:
            return self._from_the_factory()
        values = {}
        for name, other in self._other.items():
            usual = self.usual[name]
            between = usual.lerp(other, torch.rand(len(usual), generator=self._generator).to(usual))
            values[name] = between.where(between.isfinite(), usual)
        return values

    def _from_the_factory(self) -> Values:
        run = self._run
        with contextlib.suppress(NotTimed):
            drawn = Arguments.of(run.proxy, make_inputs(run.proxy, run.case, next(self._seeds), True))
            if drawn.can_take_values_of(Arguments.of(run.proxy, run.args)):
                return {
                    name: storage_words(drawn.tensors[name]) for name in self.usual.keys() & drawn.tensors
                }
        return self.usual

    @contextlib.contextmanager
    def in_every_batch(self, work: Forward) -> Iterator[None]:
        work.change_values = lambda arguments: self.writer(arguments, self.draw())()
        try:
            yield
        finally:
            work.change_values = None
            self.writer(work.inputs.copies[0], self.usual)()

    def writer(self, arguments: Arguments, values: Values) -> Thunk:
        """A function that writes `values`. Addresses and version counters stay, so a cache cannot tell."""
        pairs = [(self._part(arguments.tensors[name]), value) for name, value in values.items()]
        return lambda: [part.copy_(value) for part, value in pairs]


def _first_elements(tensor: Tensor) -> Tensor:
    stride = tensor.stride(-1) if tensor.ndim else 0
    return tensor.data.as_strided((min(_ELEMENTS, tensor.shape[-1]) if stride else 1,), (stride,))
