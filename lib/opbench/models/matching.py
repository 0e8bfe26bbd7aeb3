"""Find the nodes of a graph that one call of an op can stand in for."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from opbench.dispatch import OpsProxy
from opbench.dispatch.replacing import Takeover
from opbench.dispatch.signatures import bind, signature_of
from opbench.models.nodes import canonical_operation, cast_source, example, op_of

_COMMUTATIVE = ("add", "mul")


class Pattern:
    """An op's computation as models write it, traced from a function of the op's arguments."""

    def __init__(self, op: OpsProxy, function: Callable[..., Any], when: Callable[..., bool] | None) -> None:
        self.op, self.when, self.name = op, when, getattr(function, "__name__", op.name)
        names = list(inspect.signature(function).parameters)
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        self.arguments = [graph.placeholder(name) for name in names]
        result = function(*(fx.Proxy(node, tracer) for node in self.arguments))
        self.is_tuple = isinstance(result, tuple)
        results = result if self.is_tuple else (result,)
        if not all(isinstance(each, fx.Proxy) and each.node.op != "placeholder" for each in results):
            raise TypeError(f"a pattern of {op.name} must compute a tensor or a tuple of them")
        self.results = [each.node for each in results]
        self.root = max(self.results)
        for node in graph.nodes:
            if node is not self.root and not node.users:
                raise TypeError(f"in a pattern of {op.name}, the last result must depend on {node.name}")
            if node.op != "placeholder" and not (op_of(node) or canonical_operation(node)):
                raise TypeError(
                    f"a pattern of {op.name} cannot match {node.target}: use positional arguments"
                )


@dataclass(frozen=True)
class Match:
    op: OpsProxy
    args: tuple[Any, ...]  # the op's: nodes and constants
    results: tuple[fx.Node, ...]
    nodes: frozenset[fx.Node]  # what the call makes needless
    in_place_of: str
    is_tuple: bool = False
    when: Callable[..., bool] | None = None


@dataclass(frozen=True)
class _State:
    bound: Mapping[fx.Node, Any] = field(default_factory=dict)  # the pattern's nodes -> the graph's
    nodes: frozenset[fx.Node] = frozenset()


class Matcher:
    def __init__(self, patterns: Sequence[Pattern], takeovers: Mapping[Any, list[Takeover]]) -> None:
        self.patterns, self.takeovers = patterns, takeovers

    def matches(self, node: fx.Node, op: OpsProxy | None = None) -> Iterator[Match]:
        """The matches that end in `node`, patterns first. `Region.is_safe` has yet to approve them."""
        if node.op not in ("call_function", "call_method") or not isinstance(example(node), Tensor):
            return
        for pattern in self.patterns:
            if op is None or (pattern.op is op and not pattern.is_tuple):
                for before_casts in (True, False):
                    yield from _Search(self, pattern, example(node).dtype, before_casts).matches(node)
        for takeover in self.takeovers.get(node.target, ()):
            if op in (None, takeover.proxy) and (args := _adapted(takeover, node)) is not None:
                yield Match(takeover.proxy, args, (node,), frozenset([node]), takeover.name)


def _adapted(takeover: Takeover, node: fx.Node) -> tuple[Any, ...] | None:
    """The op's arguments, if the adapter only picks among the node's and adds constants."""
    sources = {id(example(source)): source for source in node.all_input_nodes}
    if len(sources) < len(node.all_input_nodes):  # one example for two nodes: no telling which is meant
        return None
    args = takeover.arguments(tuple(example(node.args)), dict(example(node.kwargs)))
    if args is None or any(isinstance(arg, Tensor) and id(arg) not in sources for arg in args):
        return None
    return tuple(sources.get(id(arg), arg) for arg in args)


@dataclass
class _Search:
    matcher: Matcher
    pattern: Pattern
    dtype: torch.dtype  # of the result
    before_casts: bool  # whether the op takes its inputs from before the model widens them

    def matches(self, node: fx.Node) -> Iterator[Match]:
        pattern = self.pattern
        for state in self._match(pattern.root, node, _State()):
            args = tuple(state.bound[argument] for argument in pattern.arguments)
            results = tuple(node if each is pattern.root else state.bound[each] for each in pattern.results)
            yield Match(pattern.op, args, results, state.nodes, pattern.name, pattern.is_tuple, pattern.when)

    def _match(self, wanted: Any, found: Any, state: _State) -> Iterator[_State]:
        if not isinstance(wanted, fx.Node):
            if not isinstance(found, fx.Node) and wanted == found:
                yield state
        elif wanted.op == "placeholder":
            while (
                self.before_casts and (source := cast_source(found)) and _holds(found, example(source).dtype)
            ):
                found = source
            if state.bound.get(wanted, found) == found:
                yield replace(state, bound={**state.bound, wanted: found})
        elif isinstance(found, fx.Node):
            # Ops compute in float32 and round once, so a cast that keeps the result's precision may go.
            while (source := cast_source(found)) and _holds(found, self.dtype):
                found, state = source, replace(state, nodes=state.nodes | {found})
            if state.bound.get(wanted, found) is found:
                state = _State({**state.bound, wanted: found}, state.nodes | {found})
                for theirs, ours, nodes in self._pairings(wanted, found):
                    yield from self._match_all(theirs, ours, replace(state, nodes=state.nodes | nodes))

    def _pairings(self, wanted: fx.Node, found: fx.Node) -> Iterator[tuple[Any, Any, frozenset[fx.Node]]]:
        """Each way in which `found` is the same call: the two lists of arguments, and the nodes it takes."""
        if op := op_of(wanted):
            theirs = _all_arguments(op, wanted.args, wanted.kwargs)
            if op_of(found) is op:
                yield theirs, _all_arguments(op, found.args, found.kwargs), frozenset()
            for inner in self.matcher.matches(found, op):
                if fits(inner):
                    yield theirs, _all_arguments(op, inner.args, {}), inner.nodes
            return
        pattern, graph = canonical_operation(wanted), canonical_operation(found)
        if pattern and graph and pattern.name == graph.name:
            yield pattern.args, graph.args, frozenset()
            if pattern.name in _COMMUTATIVE:
                yield pattern.args, graph.args[::-1], frozenset()

    def _match_all(self, wanted: Any, found: Any, state: _State) -> Iterator[_State]:
        if found is None or len(wanted) != len(found):
            return
        if not wanted:
            yield state
            return
        for after in self._match(wanted[0], found[0], state):
            yield from self._match_all(wanted[1:], found[1:], after)


def _holds(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether the node's dtype holds every value of `dtype`."""
    own = example(node).dtype
    return own == dtype or (own.itemsize > dtype.itemsize and own.itemsize >= 4)


def _all_arguments(op: OpsProxy, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    signature = signature_of(op._pytorch_fallback)
    try:
        args, kwargs = bind(signature, args, kwargs) if signature else (args, kwargs)
    except TypeError:  # an operator's node may name its backend
        return None
    return (*args, *kwargs.values())


def fits(match: Match) -> bool:
    """Whether the op takes these arguments, and gives what the nodes gave."""
    args, expected = example(match.args), example(match.results)
    try:
        with torch.no_grad():
            if match.when and not match.when(*args):
                return False
            result = match.op._pytorch_fallback(*args)
            return all(map(alike, result if match.is_tuple else (result,), expected))
    except Exception:  # the reference refuses them, or their sizes are not known yet
        return False


def alike(ours: Tensor, theirs: Tensor) -> bool:
    # Kernels give contiguous results, and a later `view` may count on other strides.
    same = (ours.dtype, ours.device, ours.shape) == (theirs.dtype, theirs.device, theirs.shape)
    return same and theirs.is_contiguous()
