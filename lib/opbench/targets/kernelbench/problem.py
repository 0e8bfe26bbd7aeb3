"""The op of a problem and a solution. Its first argument holds the weights, and its dimensions are sizes."""

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opbench.dispatch import OpsProxy, op
from opbench.errors import UsageError
from opbench.targets import foreign
from opbench.targets.kernelbench import building, gradients, small
from opbench.targets.kernelbench.resizing import Script
from opbench.targets.keywords import Call
from opbench.targets.modules import weights
from opbench.targets.modules.pair import CANDIDATE_SIDE, REFERENCE_SIDE, SELF, ModuleCall, Pair, Side
from opbench.targets.objects import held_tensors
from opbench.targets.sources import CANDIDATE
from opbench.tensors import map_tensors

PROBLEM = ("Model", "get_inputs", "get_init_inputs")
SOLUTION = "ModelNew"
_CAPTURES = re.compile(r"CUDAGraph|cuda\.graph|make_graphed|cudaGraph")
_DEVIATIONS = {"gpu.stream": "KernelBench calls a solution on the default stream only"}


def as_op(problem: Path, solution: Path) -> OpsProxy:
    return _as_op(problem, solution, problem.read_bytes(), solution.read_bytes())


@functools.cache
def _as_op(problem: Path, solution: Path, *texts: bytes) -> OpsProxy:
    factory = Problem(problem, solution)
    kind = inspect.Parameter.POSITIONAL_ONLY
    forward = inspect.Signature([inspect.Parameter(name, kind) for name in factory.argument_names])
    declare = op(inputs=factory, name=solution.stem, dtypes=[torch.float32], pinned=[SELF])
    proxy = declare(ModuleCall(REFERENCE_SIDE, forward))
    options: Any = {
        "backward": gradients.may_have_backward(factory.source),
        "checker": _takes_gradients,
        "deviations": _DEVIATIONS,
    }
    foreign.add_unchecked(proxy, CANDIDATE, ModuleCall(CANDIDATE_SIDE, forward), options)
    vars(proxy)["explain"] = foreign.no_dispatch
    return proxy


class Problem:
    """The input factory."""

    def __init__(self, problem: Path, solution: Path) -> None:
        self._problem = Script(problem)
        self._solution = self._problem if solution == problem else Script(solution)
        if not self._solution.defines(SOLUTION):
            raise UsageError(f"{solution} does not define {SOLUTION}")
        self.source = solution.read_text(errors="replace")
        self.sizes = self._problem.sizes_behind(PROBLEM)
        self.sizes = {name: size for name, size in self.sizes.items() if name not in ("dtype", "device")}
        # The rest, such as a stride or a count of layers, say which problem this is.
        self.input_sizes = [name for name in self._problem.sizes_behind(["get_inputs"]) if name in self.sizes]
        self.argument_names = self._problem.parameters_of("Model", "forward")[1:]
        for script in dict.fromkeys([self._problem, self._solution]):
            script.prepare(self.sizes)
        self._latest: Models | None = None
        keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, keyword) for name in ("dtype", "device")]
            + [inspect.Parameter(name, keyword, default=size) for name, size in self.sizes.items()]
        )

    def __call__(self, dtype: torch.dtype, device: str, /, **sizes: int) -> Call:
        key = (self.sizes | sizes, dtype, device)
        if self._latest is None or self._latest.key != key:
            self._latest = None  # its memory is needed
            self._latest = Models(self._problem, self._solution, *key)
        models = self._latest
        with torch.device(device):
            given = models.names["get_inputs"]()
        placed = map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None), given)
        return Call((models.weights(), *placed), {})

    def elements(self, sizes: Mapping[str, int]) -> float:
        """In the inputs, the weights and every result of a forward pass. Infinite if that is unknown."""
        return small.elements(self._problem, sizes)

    def small_sizes(self) -> dict[str, int]:
        """Sizes at which float64 runs of the reference are cheap."""
        return small.find(self._problem, self.sizes, self.input_sizes)


class Models(Pair):
    """Both models for one case. As in KernelBench, they stay in training mode."""

    def __init__(
        self, problem: Script, solution: Script, sizes: Mapping[str, int], dtype: torch.dtype, device: str
    ) -> None:
        self.key, self._solution = (sizes, dtype, device), solution
        self._shares_file = solution is problem
        self._source, self._derives = solution.path.read_text(errors="replace"), False
        self._forward_only: str | None = None
        with weights.seeded(), torch.device("meta" if device == "meta" else "cpu"):
            self.names = problem.run(sizes)
            with weights.seeded():
                reference = self.names["Model"](*self.names["get_init_inputs"]())
            own, telling = weights.weights_of(reference), weights.telling_values(reference)
            # A solution that calls `batch_norm` itself has no reason to count its batches.
            counters = [name for name in own if name.endswith(weights.COUNTER)]
            self._initial = {name: _as_now(each) for name, each in own.items() if name not in counters}
            self._final = self._initial | telling
            for name, values in telling.items():
                self._initial[name] = _as_now(own[name], copied=True)
                own[name].copy_(values)
            reference.to(device, dtype)
        super().__init__(reference, self._build_solution, unjudged=counters)

    def _build_solution(self, placed: Mapping[str, Tensor]) -> Side:
        sizes, dtype, device = self.key
        with weights.seeded():
            names = self.names if self._shares_file else self._solution.run(sizes)
        built = building.build_like(
            self._initial, self._final, lambda: names[SOLUTION](*self.names["get_init_inputs"]())
        )
        self._derives = built.derives
        with weights.seeded():
            model = built.model.to(device, dtype)
            return Side(model, built.pairs, placed, built.transposed, bool(_CAPTURES.search(self._source)))

    def why_forward_only(self, args: tuple[Any, ...]) -> str:
        if self._forward_only is None:
            self.candidate  # noqa: B018 - building it shows whether it derives
            is_plain = gradients.is_plain_pytorch(self._source)
            self._forward_only = gradients.why_forward_only(
                self, args, is_plain=is_plain, derives=self._derives
            )
        return self._forward_only


def _as_now(weight: Tensor, copied: bool = False) -> Tensor:
    """A weight of the same kind, which moving or casting its module leaves alone."""
    values = weight.detach().clone() if copied else weight.detach()
    return nn.Parameter(values, requires_grad=False) if isinstance(weight, nn.Parameter) else values


def _takes_gradients(*args: Any) -> bool | str:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in held_tensors(args))):
        return True
    why = args[0].pair.why_forward_only(args)
    return f"it is forward-only: {why}" if why else True
