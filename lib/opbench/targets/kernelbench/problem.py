"""The op of a problem and a solution. Its first argument holds both models, and its dimensions are sizes."""

import copy
import functools
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opbench._compat.dispatcher import without_torch_function
from opbench.dispatch import OpsProxy, op
from opbench.errors import UsageError
from opbench.targets import foreign
from opbench.targets.kernelbench import small, weights
from opbench.targets.kernelbench.resizing import Script
from opbench.tensors import map_tensors, total_bytes

PROBLEM = ("Model", "get_inputs", "get_init_inputs")
SOLUTION = "ModelNew"
_AS_IN_KERNELBENCH: Any = {
    "backward": False,
    "deviations": {"gpu.stream": "KernelBench calls a solution on the default stream only"},
}


def as_op(problem: Path, solution: Path) -> OpsProxy:
    return _as_op(problem, solution, problem.read_bytes(), solution.read_bytes())


@functools.cache
def _as_op(problem: Path, solution: Path, *texts: bytes) -> OpsProxy:
    factory = Problem(problem, solution)
    proxy = op(inputs=factory, name=solution.stem, dtypes=[torch.float32], bytes_moved=_bytes_moved)(
        _ModelCall("reference", factory.argument_names)
    )
    foreign.add_unchecked(
        proxy, "candidate", _ModelCall("candidate", factory.argument_names), _AS_IN_KERNELBENCH
    )
    vars(proxy)["explain"] = foreign.no_dispatch
    return proxy


class Problem:
    """The input factory."""

    def __init__(self, problem: Path, solution: Path) -> None:
        self._problem = Script(problem)
        self._solution = self._problem if solution == problem else Script(solution)
        if not self._solution.defines(SOLUTION):
            raise UsageError(f"{solution} does not define {SOLUTION}")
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

    def __call__(self, dtype: torch.dtype, device: str, /, **sizes: int) -> tuple[Any, ...]:
        key = (self.sizes | sizes, dtype, device)
        if self._latest is None or self._latest.key != key:
            self._latest = None  # its memory is needed
            self._latest = Models(self._problem, self._solution, *key)
        models = self._latest
        map_tensors(Tensor.detach, models.weights)  # shows them to a mode that measures the case
        with torch.device(device):
            given = models.names["get_inputs"]()
        return models, *map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None), given)

    def small_sizes(self) -> dict[str, int]:
        """Sizes at which float64 runs of the reference are cheap."""
        return small.find(self._problem, self.sizes, self.input_sizes)


class Models:
    """Both models for one case. As in KernelBench, they stay in training mode."""

    def __init__(
        self, problem: Script, solution: Script, sizes: Mapping[str, int], dtype: torch.dtype, device: str
    ) -> None:
        self.key, self.dtype = (sizes, dtype, device), dtype
        with weights.seeded(), torch.device("meta" if device == "meta" else "cpu"):
            self.names = problem.run(sizes)
            self.reference = self._placed(self._build(self.names["Model"]))
        self._solution = None if solution is problem else solution
        self.weights = [*self.reference.parameters(), *self.reference.buffers()]

    @functools.cached_property
    def candidate(self) -> nn.Module:
        """Built in the candidate's first call, so that a failure here is its own."""
        with weights.seeded():
            names = self._solution.run(self.key[0]) if self._solution else self.names
        return self._placed(weights.build_like(self.reference, lambda: self._build(names[SOLUTION])))

    @functools.cached_property
    def in_float64(self) -> nn.Module:
        with without_torch_function(), weights.seeded():
            return copy.deepcopy(self.reference).double()

    def _build(self, kind: type[nn.Module]) -> nn.Module:
        with weights.seeded():
            return kind(*self.names["get_init_inputs"]())

    def _placed(self, model: nn.Module) -> nn.Module:
        return model.to(self.key[2], self.dtype).requires_grad_(False)

    def __repr__(self) -> str:
        return "<Model and ModelNew>"


class _ModelCall:
    """Calls the reference or the candidate. Both go through this, so that its cost favours neither."""

    def __init__(self, model: str, names: list[str]) -> None:
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind) for name in ("_models", *names)]
        )
        # Recurrent layers check the dtype of their weights, so the oracle cannot widen those in passing.
        self._model, self._widened = model, "in_float64" if model == "reference" else model

    def __call__(self, models: Models, *args: Any) -> Any:
        is_widened = models.dtype != torch.float64 and _holds_float64(args)
        return getattr(models, self._widened if is_widened else self._model)(*args)


def _holds_float64(values: Iterable[Any]) -> bool:
    """Several times as fast as a search by `tensors_in`."""
    for value in values:
        if isinstance(value, (list, tuple, dict)):
            if _holds_float64(value.values() if isinstance(value, dict) else value):
                return True
        elif isinstance(value, Tensor) and value.dtype is torch.float64:
            return True
    return False


def _bytes_moved(models: Models, *args: Any) -> int:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return total_bytes((args, models.weights, models.reference(*map_tensors(Tensor.clone, args))))
