"""Classify FX nodes in a way that does not depend on how the graph was captured."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.nn import functional

from opbench._compat.dispatcher import OpOverload, OpOverloadPacket
from opbench._compat.graphs import NN_BUILTINS, has_hooks
from opbench.dispatch import OpsProxy
from opbench.dispatch.call_sites import in_words, is_users
from opbench.dispatch.torch_library.selection import proxy_of

_CASTS = ("to", "_to_copy", "float", "double", "half", "bfloat16", "type", "type_as")
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul"}
_DEFAULT_KEYWORDS = {"alpha": 1, "inplace": False, "rounding_mode": None, "dtype": None}
_PURE_MODULES = ("torch", "torch.functional", "torch.nn.functional", NN_BUILTINS, "_operator", "builtins")
_WRITING_OPERATORS = {name for name in vars(operator) if name[0] == "i" and name[1:] in vars(operator)}
_WRITING_OPERATORS |= {"iand", "ior", "setitem", "delitem", "setattr", "backward"}


class Operation(NamedTuple):
    name: str
    args: tuple[Any, ...]


def example(value: Any) -> Any:
    """The fake tensor or number that a node stood for when the graph was captured."""
    return fx.node.map_arg(value, lambda node: node.meta.get("example_value", node.meta.get("val")))


def op_of(node: fx.Node) -> OpsProxy | None:
    if node.op != "call_function":
        return None
    return node.target if isinstance(node.target, OpsProxy) else proxy_of(node.target)


def name_of(node: fx.Node) -> str:
    """The name of the method, or Python or PyTorch function, that a node calls. Empty for other nodes."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        namespace, name = str(target).split(".")[:2]
        return name if namespace == "aten" else ""
    name = getattr(target, "__name__", "")
    is_switch = name.startswith(("set_", "_set_", "manual_seed", "use_"))
    return name if getattr(target, "__module__", None) in _PURE_MODULES and not is_switch else ""


def canonical_operation(node: fx.Node) -> Operation | None:
    """What a node computes, in one form for equivalents such as `x ** 2` and `aten.mul(x, x)`."""
    name = name_of(node)
    name, args = _SYNONYMS.get(name, name), node.args
    kwargs = {key: value for key, value in node.kwargs.items() if _DEFAULT_KEYWORDS.get(key, ...) != value}
    if name == "mean":
        return _mean(dict(zip(("input", "dim", "keepdim", "dtype"), args, strict=False)) | kwargs)
    if not name or not args or kwargs:
        return None
    if (name == "pow" and args[1:] == (2,)) or (name == "mul" and len(args) == 2 and args[0] is args[1]):
        return Operation("square", args[:1])
    return Operation(name, args[:1] if name == "silu" and args[1:] == (False,) else args)


def _mean(given: dict[str, Any]) -> Operation | None:
    if given.keys() - {"keepdims"} - {"keepdim"} != {"input", "dim"}:
        return None
    dims = tuple(given["dim"]) if isinstance(given["dim"], (list, tuple)) else (given["dim"],)
    if isinstance(value := example(given["input"]), Tensor) and all(type(dim) is int for dim in dims):
        dims = tuple(dim - value.ndim if dim >= 0 else dim for dim in dims)
    return Operation("mean", (given["input"], dims, given.get("keepdim", given.get("keepdims", False))))


def cast_source(node: Any) -> fx.Node | None:
    """The node that this one converts from one floating-point dtype to another, if that is all it does."""
    if not isinstance(node, fx.Node) or name_of(node) not in _CASTS or not node.args:
        return None
    source: Any = node.args[0]
    before, after = example(source), example(node)
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return None
    is_cast = before.is_floating_point() and after.is_floating_point() and before.device == after.device
    return source if is_cast else None


def is_no_op(node: fx.Node) -> bool:
    """Whether it only asserts a dtype, or reads one that nothing uses."""
    return name_of(node) == "_assert_tensor_metadata" or (name_of(node) == "getattr" and not node.users)


def writes(node: fx.Node) -> bool:
    """Whether it changes its first argument, or an `out=` one."""
    name = name_of(node)
    in_place = name in _WRITING_OPERATORS or (
        name.endswith("_") and name not in ("and_", "or_", "not_", "is_")
    )
    in_place |= name.startswith(("__i", "__set"))
    if getattr(node.target, "__module__", None) == functional.__name__:
        in_place |= any(arg is True for arg in node.args[-1:])  # `inplace`, given by position
    return in_place or bool(node.kwargs.get("inplace")) or node.kwargs.get("out") is not None


def is_barrier(node: fx.Node) -> bool:
    """Whether no work may move across this node: it writes, switches a mode, or is not known."""
    if node.op in ("placeholder", "get_attr") or is_stand_in(node):
        return False
    if node.op == "call_module" and node.graph.owning_module:
        parts = node.graph.owning_module.get_submodule(str(node.target)).modules()
        return not all(map(_is_plain, parts))
    if op := op_of(node):
        return bool(op.spec.mutates)
    return not name_of(node) or writes(node)


def _is_plain(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_torchs and not (has_hooks(module) or getattr(module, "inplace", False))


def as_target(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Mark `function` as a replacement of nodes, and give it the name that the graph's code will show."""
    function.__name__ = function.__qualname__ = name if name.isidentifier() else "ops"
    vars(function)["is_stand_in"] = True
    return function


def is_stand_in(node: fx.Node) -> bool:
    return "is_stand_in" in getattr(node.target, "__dict__", ())


def call_site(node: fx.Node) -> str:
    """Where the model's code made this node."""
    paths = [entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values()]
    module = (
        re.sub(r"^[LG]\['\w+'\]\.?", "", re.sub(r"\._modules\['(\w+)'\]", r".\1", paths[-1])) if paths else ""
    )
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    file, line = next((frame for frame in reversed(frames) if is_users(frame[0])), ("graph", node.name))
    return in_words(file, line, module)
