"""The probe of custom operators' fakes, from which `torch.compile` takes shapes and strides."""

from typing import Any

from torch import Tensor

from opbench._compat.dispatcher import DispatchMode, FakeTensorMode
from opbench._compat.trees import pytree
from opbench.tensors import tensors_in
from opbench.validation.rule import Fault
from opbench.validation.trial import Trial


def fakes(trial: Trial) -> None:
    """Compare what each custom operator that the backend calls returns with what its fake promises."""
    arguments = trial.draw().copy()
    try:
        with _CustomCalls() as watcher:
            trial.kernel(*arguments.args)
    except Exception:  # `base` reports it, unless the watcher is the cause
        return
    for operator, args, kwargs, result in watcher.calls:
        try:
            with FakeTensorMode(allow_fallback_kernels=False) as mode:
                given = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
                promised = _outline(operator(*given[0], **given[1]))
        except Exception:  # it has no fake, or one whose sizes depend on values
            continue
        if promised != (real := _outline(result)):
            raise Fault(
                "metadata",
                f"the fake of {operator.name()} gives {promised}, and the operator {real}, "
                "so torch.compile would go wrong",
            )
        trial.margin = 0.0


class _CustomCalls(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace not in ("aten", "prim", "prims"):
            self.calls.append((func, args, kwargs or {}, result))
        return result


def _outline(result: Any) -> str:
    def one(tensor: Tensor) -> str:
        kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        return kind if tensor.is_contiguous() else f"{kind} with strides {tensor.stride()}"

    return ", ".join(map(one, tensors_in(result))) or "no tensor"
