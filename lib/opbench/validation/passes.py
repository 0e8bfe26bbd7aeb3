"""One call of a function, and its backward, with a name for every result."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import Arguments
from opbench.targets.objects import comparable, is_copied, leaves

Results = dict[str, Any]
GRADIENT = "gradient of "


def named_leaves(value: Any, name: str = "output") -> Results:
    """The leaves of a nested result, by path. Lists, tuples and named tuples are all indexed alike."""
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif not isinstance(value, Tensor) and is_copied(value):
        found = ((path, comparable(leaf)) for path, leaf in leaves(value, name))
        return {path: leaf for path, leaf in found if leaf is not ...}
    else:
        return {name: value}
    return {
        path: leaf for key, item in items for path, leaf in named_leaves(item, f"{name}[{key!r}]").items()
    }


def after_the_call(arguments: Arguments, mutated: Sequence[str]) -> Results:
    return {f"{name} after the call": value for name, value in arguments.now(mutated).items()}


def detached(results: Results) -> Results:
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in results.items()}


class Pass:
    """Calls `function` on `arguments`, which it takes over.

    `wanted` names the inputs to differentiate. What is at the `mutated` paths counts among the outputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        wanted: Sequence[str] = (),
        mutated: Sequence[str] = (),
    ) -> None:
        self.leaves = {name: arguments.tensors[name].requires_grad_() for name in wanted}
        with torch.set_grad_enabled(bool(wanted)):
            # Autograd forbids changing a leaf in place.
            self.arguments = arguments.map(torch.clone, [name for name in wanted if name in mutated])
            self.result = function(*self.arguments.args)
        self.returned = named_leaves(self.result)
        self.outputs = self.returned | after_the_call(self.arguments, mutated)

    def differentiable(self) -> dict[str, Tensor]:
        return {
            name: out for name, out in self.outputs.items() if isinstance(out, Tensor) and out.requires_grad
        }

    def backward(self, upstream: Mapping[str, Tensor], *, retain: bool = False) -> Results:
        outputs = [self.outputs[name] for name in upstream]
        gradients = torch.autograd.grad(
            outputs,
            list(self.leaves.values()),
            [gradient.to(output.dtype) for gradient, output in zip(upstream.values(), outputs, strict=True)],
            retain_graph=retain,
            allow_unused=True,
        )
        return {
            GRADIENT + name: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            for (name, leaf), gradient in zip(self.leaves.items(), gradients, strict=True)
        }
