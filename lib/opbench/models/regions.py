"""Replace a match's nodes by one call of the op, where that cannot change the graph's results."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from opbench.dispatch.substitutions import substitute
from opbench.models.matching import Match
from opbench.models.nodes import as_target, cast_source, example, is_barrier, is_no_op, name_of, writes


class Region:
    """A match, with the casts that lead into it and the nodes that it reads."""

    def __init__(self, match: Match) -> None:
        self.match = match
        arguments: list[fx.Node] = []
        fx.node.map_arg(match.args, arguments.append)
        self.inputs = list(dict.fromkeys(arguments))
        self.steps: set[fx.Node] = set()
        for result in match.results:
            self._walk(result)
        self.nodes = set(match.nodes)  # those that go; a cast that others use too stays
        for cast in sorted(self.steps - self.nodes, reverse=True):
            if not self._outside_users(cast):
                self.nodes.add(cast)
        # A residual sum may be used before it is normalised.
        self.place = min([max(self.nodes), *(u for r in match.results for u in self._outside_users(r))])

    def _walk(self, node: fx.Node) -> None:
        if node in self.steps or node in self.inputs:
            return
        source = cast_source(node)
        if not (source or node in self.match.nodes):
            self.inputs.append(node)
            return
        self.steps.add(node)
        for each in [source] if source else node.all_input_nodes:
            self._walk(each)

    def _outside_users(self, node: fx.Node) -> list[fx.Node]:
        def is_inside(user: fx.Node) -> bool:
            reads_dtype = name_of(user) == "getattr" and user.args[1] in ("dtype", "device")
            return user in self.nodes or is_no_op(user) or (reads_dtype and set(user.users) <= self.nodes)

        return [user for user in node.users if not is_inside(user)]

    def is_safe(self) -> bool:
        results, first, last = self.match.results, min(self.steps), max(self.nodes)
        if any(self._outside_users(node) for node in self.nodes - set(results)):
            return False  # both the nodes and the op would run
        if any(node in self.nodes or (node >= self.place and node.op != "get_attr") for node in self.inputs):
            return False
        if any(is_barrier(node) for node in _after(first, last) if node not in self.steps):
            return False
        if not any(getattr(r.meta.get("example_value"), "requires_grad", True) for r in results):
            return True
        # Backward needs the op's inputs unchanged, where the nodes may have kept a float32 copy.
        kept = _storages([*self.inputs, *results[:-1]])
        return not any(
            writes(node) and kept & _storages([*node.args[:1], node.kwargs.get("out")])
            for node in _after(last)
        )

    def replace(self, site: str) -> None:
        graph, results = self.place.graph, self.match.results
        function = self._stand_in(site)
        for node in self.inputs:
            if node >= self.place:
                self.place.prepend(node)
        with graph.inserting_before(self.place):
            new = [call := graph.call_function(function, tuple(self.inputs))]
            if self.match.is_tuple:
                new = [graph.call_function(operator.getitem, (call, i)) for i in range(len(results))]
                key = "example_value" if "example_value" in results[-1].meta else "val"
                call.meta = results[-1].meta | {key: tuple(example(results))}
        erased = self.nodes | {u for n in self.nodes for u in set(n.users) - set(self._outside_users(n))}
        for old, node in zip(results, new, strict=True):
            node.meta = dict(old.meta)
            old.replace_all_uses_with(node, lambda user: user not in erased)
        sources = {source for node in erased for source in node.all_input_nodes} - erased
        for node in sorted(erased, reverse=True):
            graph.erase_node(node)
        for node in filter(is_no_op, sources):
            graph.erase_node(node)

    def _stand_in(self, site: str) -> Callable[..., Any]:
        """A function that calls the op, or the old nodes in a bisection and on inputs that no longer fit."""
        original, dtypes = self._extracted(), _dtypes(example(self.inputs))
        op, when, in_place_of = self.match.op, self.match.when, self.match.in_place_of
        slots: dict[fx.Node, Any] = {node: _Slot(self.inputs.index(node)) for node in self.inputs}
        template = fx.node.map_arg(self.match.args, slots.__getitem__)

        def call(*values: Any) -> Any:
            args = fx.node.map_aggregate(template, lambda v: values[v.index] if type(v) is _Slot else v)
            if _dtypes(values) != dtypes or (when and not when(*args)):
                return original(*values)
            return substitute(op, args, {}, lambda: original(*values), in_place_of, site)

        return as_target(call, op.name)

    def _extracted(self) -> Callable[..., Any]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(self.inputs)}
        for node in sorted(self.steps):
            if source := cast_source(node):
                copies[node] = graph.call_method("to", (copies[source], example(node).dtype))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        results = tuple(copies[result] for result in self.match.results)
        graph.output(results if self.match.is_tuple else results[0])
        return fx.GraphModule(nn.Module(), graph).forward


@dataclass(frozen=True)
class _Slot:
    index: int


def _dtypes(values: Sequence[Any]) -> list[Any]:
    return [value.dtype if isinstance(value, Tensor) else None for value in values]


def _after(first: fx.Node, last: fx.Node | None = None) -> Iterator[fx.Node]:
    node = first.next
    while node.op not in ("output", "root") and (last is None or node < last):
        yield node
        node = node.next


def _storages(nodes: Sequence[Any]) -> set[int]:
    return {id(value.untyped_storage()) for value in example(nodes) if isinstance(value, Tensor)}
