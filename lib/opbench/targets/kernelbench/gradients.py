"""Whether a solution is differentiable. Most are forward-only, and none says so.

A kernel outside autograd may leave an output that requires grad, with a gradient that is silently wrong.
So a solution with code other than PyTorch's counts only if it has written a backward.
"""

import ast
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opbench.dispatch import Declined
from opbench.errors import describe_error
from opbench.targets.arguments import Arguments, is_real
from opbench.targets.modules.pair import CANDIDATE_SIDE, REFERENCE_SIDE, SELF, Pair
from opbench.targets.objects import held_tensors
from opbench.tensors import graph_nodes

_KERNELS = re.compile(r"load_inline|cpp_extension|triton|ctypes|torch\.ops\.|opbench\.jit")
_WRITTEN_BY_HAND = "torch::autograd::CppNode"


def may_have_backward(source: str) -> bool:
    """False for the usual solution, which has kernels of its own and nowhere speaks of a backward."""
    return not _KERNELS.search(source) or "backward" in source.lower()


def is_plain_pytorch(source: str) -> bool:
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.partition(".")[0] for module in modules}
    return not _KERNELS.search(source) and packages <= {"torch", *sys.stdlib_module_names}


class _Graph(NamedTuple):
    outputs: list[torch.Tensor]  # that require grad
    reached: set[str]  # the inputs and weights
    has_own_backward: bool


def why_forward_only(pair: Pair, args: Sequence[Any], *, is_plain: bool, derives: bool) -> str:
    """Call both models with gradients, and say why the solution's are not to be judged, if they are not."""
    arguments = Arguments(args, [SELF])
    try:
        theirs = _graph(lambda w, *rest: pair(REFERENCE_SIDE, w, rest, {}), arguments)
        ours = _graph(lambda w, *rest: pair(CANDIDATE_SIDE, w, rest, {}), arguments)
        if ours.outputs and not ours.has_own_backward:
            torch.autograd.backward(ours.outputs, [torch.ones_like(output) for output in ours.outputs])
    except Declined:
        raise
    except Exception as error:
        return f"with requires_grad it raises {describe_error(error)}"
    if len(ours.outputs) < len(theirs.outputs):
        return "an output has no gradient"
    if not (is_plain or ours.has_own_backward):
        return "it has code other than PyTorch's, and no backward of its own"
    if derives:
        return "its constructor derives something from the weights"
    # Plain code that trains its inputs and skips a weight has a fault, unless it uses a copy of that weight.
    is_excused = not is_plain or _keeps_own_tensors(pair)
    lost = [name for name in theirs.reached - ours.reached if is_excused or name not in arguments.weights]
    return f"no gradient reaches {min(lost)}" if lost else ""


def _graph(model: Callable[..., Any], arguments: Arguments) -> _Graph:
    given = arguments.copy()
    leaves = {name: given.tensors[name].requires_grad_() for name in given.reals()}
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        inputs = [name for name in leaves if name not in given.weights]  # it may change them in place
        outputs = [
            out for out in held_tensors(model(*given.map(torch.clone, inputs).args)) if out.requires_grad
        ]
    nodes = graph_nodes(outputs)
    ends = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    by_hand = any(
        isinstance(node, torch.autograd.function.BackwardCFunction) or _WRITTEN_BY_HAND in node.name()
        for node in nodes
    )
    return _Graph(outputs, {name for name, leaf in leaves.items() if id(leaf) in ends}, by_hand)


def _keeps_own_tensors(pair: Pair) -> bool:
    """Whether the solution holds a tensor that takes no gradient, where the problem has none such."""
    side = pair.candidate
    frozen = [place for place in side.places if not place.trains and place.name not in pair.frozen]
    attributes = [leaf for _, leaf in side.attribute_leaves() if isinstance(leaf, torch.Tensor)]
    stored = len([*side.module.parameters(), *filter(is_real, side.module.buffers())])
    return bool(frozen or attributes) or stored > len([p for p in side.places if is_real(p.own)])
