"""`opbench.swap`: route one Hugging Face model's RMSNorm, RoPE and MLP activation through our ops.

A swapped module gets a subclass of its class, so its parameters, hooks and attributes are never touched.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from opbench._compat.graphs import has_hooks
from opbench.dispatch import OpsProxy
from opbench.errors import UsageError, find_name
from opbench.models import llama
from opbench.models.llama import Forward, Unsupported

# Their rotary embeddings hold each angle twice, which no trial of an attention module could show.
FAMILIES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "smollm3")

# By op: how the names of the classes that it serves end, and what makes their new `forward`.
_PARTS: dict[str, tuple[str, Callable[[Forward], Forward]]] = {
    "rmsnorm": ("RMSNorm", llama.norm_forward),
    "rope": ("Attention", llama.attention_forward),
    "silu_and_mul": ("MLP", llama.mlp_forward),
}
_ORIGINAL = "_opbench_original"


class Swap:
    """The result of `swap`: `swapped` is module name -> op, and `left_alone` is module name -> why."""

    def __init__(self) -> None:
        self.swapped: dict[str, str] = {}
        self.left_alone: dict[str, str] = {}
        self._modules: dict[str, nn.Module] = {}

    def undo(self) -> None:
        """Give every module its own class back. A second call does nothing."""
        for name, module in list(self._modules.items()):
            if original := vars(type(module)).get(_ORIGINAL):
                module.__class__ = original
                del self._modules[name], self.swapped[name]
        if self._modules:
            raise RuntimeError(
                f"{', '.join(self._modules):.200} stay swapped: something has changed their classes since, "
                "as a parametrization does. Remove that, and undo again."
            )

    def __enter__(self) -> "Swap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"{op}: {modules}" for op, modules in _grouped(self.swapped).items()]
        return "\n".join([*(lines or ["Nothing is swapped."]), *self._reasons()])

    def _reasons(self) -> list[str]:
        return [f"left alone: {modules}: {why}" for why, modules in _grouped(self.left_alone).items()]


def _grouped(by_module: dict[str, str]) -> dict[str, str]:
    groups: dict[str, list[str]] = {}
    for name, value in by_module.items():
        groups.setdefault(value, []).append(name or "the module itself")
    return {key: first + (f" and {len(rest)} more" if rest else "") for key, (first, *rest) in groups.items()}


def swap(model: nn.Module, /, *ops: OpsProxy | str) -> Swap:
    """Route this model's RMSNorm, RoPE and MLP activation through `opbench.ops`, until `.undo()`.

    It warns of such modules that it leaves alone. `ops` picks among rmsnorm, rope and silu_and_mul.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap needs a torch.nn.Module, not {type(model).__name__}")
    wanted = [find_name("op to swap in", getattr(op, "name", op), _PARTS) for op in ops] or list(_PARTS)
    done, classes = Swap(), {}
    for name, module in model.named_modules():
        for op in wanted:
            if any(kind.__name__.endswith(_PARTS[op][0]) for kind in type(module).__mro__):
                try:
                    classes[name] = _class_for(module, op)
                    done.swapped[name], done._modules[name] = op, module
                except Unsupported as reason:
                    done.left_alone[name] = str(reason)
    if not (done.swapped or done.left_alone):
        raise UsageError(
            f"{type(model).__name__} has no module to swap; swap knows the models {', '.join(FAMILIES)} "
            "of transformers. For others, see opbench.replacing and opbench.FusionExecutor"
        )
    if done.left_alone:
        warnings.warn("\n".join(done._reasons()), stacklevel=2)
    for name, kind in classes.items():
        done._modules[name].__class__ = kind
    return done


def _class_for(module: nn.Module, op: str) -> type[nn.Module]:
    kind: Any = type(module)
    if hasattr(kind, _ORIGINAL):
        raise Unsupported("it is swapped already")
    if kind.__module__ not in [f"transformers.models.{name}.modeling_{name}" for name in FAMILIES]:
        raise Unsupported(f"{kind.__name__} is not transformers' own class for one of {', '.join(FAMILIES)}")
    if "forward" in vars(module) or inspect.unwrap(kind.forward).__module__ != kind.__module__:
        raise Unsupported("another library has replaced its forward")
    if op == "silu_and_mul":
        _require_plain_silu(getattr(module, "act_fn", None))
    return _subclass(kind, op, kind.forward, vars(sys.modules[kind.__module__]).get(llama.ROTATE))


def _require_plain_silu(activation: Any) -> None:
    name = type(activation).__name__
    if not isinstance(activation, nn.Module) or name not in ("SiLU", "SiLUActivation"):
        raise Unsupported(f"its activation is {name}, not SiLU")
    if has_hooks(activation):
        raise Unsupported("its activation has hooks, which the op would pass by")


@functools.cache
def _subclass(kind: type[nn.Module], op: str, forward: Forward, rotation: Any) -> type[nn.Module]:
    """The subclass that calls `op`. It is made again if `forward` or its `rotation` has been patched."""
    members = {"forward": _PARTS[op][1](forward), _ORIGINAL: kind, "__reduce_ex__": _as_original}
    return type(kind.__name__, (kind,), members | {"__module__": __name__})


def _as_original(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Copy and pickle as the plain class: no `undo` would reach a copy, and it loads without opbench."""
    return object.__new__, (getattr(module, _ORIGINAL),), module.__getstate__()
