"""The fusion executor, which replaces parts of a captured graph by calls of ops."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from opbench import ops as builtin
from opbench._compat import graphs
from opbench.dispatch import OpsProxy, substitutions
from opbench.dispatch.executors.executor import Executor, require_op
from opbench.dispatch.replacing import function_name, takeovers
from opbench.models import patterns, tracing
from opbench.models.matching import Matcher, Pattern, alike, fits
from opbench.models.nodes import as_target, call_site, example, is_stand_in, name_of, op_of
from opbench.models.regions import Region
from opbench.tensors import tensors_in

F = TypeVar("F", bound=Callable[..., Any])

_VIEWS = ("getitem", "chunk", "split")


@dataclass(frozen=True)
class Rewrite:
    ops: tuple[str, ...]
    in_place_of: str
    call_site: str


class FusionExecutor(Executor):
    """Replaces parts of a graph by ops: `torch.compile(model, backend=FusionExecutor())`, or `rewrite`.

    Args:
        ops: those that it may put into a graph. Default: the built-in ones.
        then: a torch.compile backend, such as "inductor", for the rewritten graph. Default: run it eagerly.
    """

    def __init__(
        self,
        name: str = "fusion",
        *,
        ops: Iterable[OpsProxy] | None = None,
        then: str | Callable[..., Any] | None = None,
        version: str = "",
    ) -> None:
        super().__init__(name, version=version)
        self.__name__ = name  # torch.compile's messages use it
        self._ops = [getattr(builtin, each) for each in builtin.__all__] if ops is None else list(ops)
        for op in self._ops:
            require_op(op)
        self._then = None if then is None else graphs.compile_backend(then)
        self._patterns = [Pattern(*entry) for entry in patterns.BUILT_IN]
        self._decompositions: dict[Any, Callable[..., Any]] = {}
        self.rewrites: list[Rewrite] = []

    @property
    def ops(self) -> list[OpsProxy]:
        return list(dict.fromkeys([*self._ops, *super().ops]))

    def pattern(self, op: OpsProxy, *, when: Callable[..., bool] | None = None) -> Callable[[F], F]:
        """Decorator for a function of the op's arguments that computes it as a model would write it.

        `when(*args)` says whether the op takes these arguments, from their shapes and dtypes alone.
        """
        require_op(op)

        def add(function: F) -> F:
            self._patterns.append(Pattern(op, function, when))
            self._ops.append(op)
            return function

        return add

    def decomposition(self, target: Callable[..., Any]) -> Callable[[F], F]:
        """Decorator for a function that computes `target`, such as a custom operator, from smaller steps."""
        if not callable(target):
            raise TypeError(f"a decomposition is of a function or an operator, not {target!r}")

        def add(function: F) -> F:
            self._decompositions[_key_of(target)] = function
            return function

        return add

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
        self._rewrite_all(module, example_inputs)
        if options and self._then is graphs.compile_backend("inductor"):  # it takes these as its config
            inductor = graphs.InductorBackend(options.get("mode"), options.get("options"), None)
            return inductor(module, list(example_inputs))
        return self._then(module, list(example_inputs), **options) if self._then else module.forward

    def rewrite(self, module: fx.GraphModule, example_inputs: Sequence[Any] | None = None) -> fx.GraphModule:
        """A rewritten copy that shares the parameters. A graph of `symbolic_trace` needs `example_inputs`."""
        if not isinstance(module, fx.GraphModule):
            raise TypeError(f"expected a torch.fx.GraphModule, not {type(module).__name__}")
        if example_inputs is None and not tracing.has_examples(module):
            raise ValueError("this graph records no shapes or dtypes, so it needs example_inputs")
        rewritten = _copied(module)
        inputs = [example_inputs] if isinstance(example_inputs, Tensor) else example_inputs
        self._rewrite_all(rewritten, inputs)
        return rewritten

    def _rewrite_all(self, module: fx.GraphModule, example_inputs: Sequence[Any] | None) -> None:
        if example_inputs is not None and not tracing.has_examples(module):
            tracing.inline_wrappers(module)
            tracing.add_examples(module, example_inputs)
        self.rewrites += self._rewrite(module, self._spend)
        for inner in module.children():  # the bodies of checkpoints and the like
            if isinstance(inner, fx.GraphModule):
                self._rewrite_all(inner, None)

    def _rewrite(self, module: fx.GraphModule, spend: Callable[[], bool], site: str = "") -> list[Rewrite]:
        allowed = self.ops
        matcher = Matcher(self._patterns, takeovers(dict.fromkeys([*allowed, builtin.rmsnorm])))

        def largest(node: fx.Node) -> Region | None:
            regions = (Region(each) for each in matcher.matches(node) if each.op in allowed and fits(each))
            return max(filter(Region.is_safe, regions), key=lambda region: len(region.nodes), default=None)

        # Chosen from the end, so that the largest wins. Made from the start, so that fuel n is the first n.
        taken: set[fx.Node] = set()
        roots = set()
        for node in reversed(module.graph.nodes):
            if node not in taken and (region := largest(node)) and not region.nodes & taken:
                taken |= region.nodes
                roots.add(node)
        made = []
        for node in [node for node in module.graph.nodes if node in roots or node not in taken]:
            if node not in roots:
                made += self._claim_decomposed(module, node, spend, site)
            elif (region := largest(node)) and spend():
                match = region.match
                made.append(Rewrite((match.op.name,), match.in_place_of, site or call_site(node)))
                region.replace(made[-1].call_site)
        module.graph.lint()
        module.recompile()
        return made

    def _claim_decomposed(
        self, module: fx.GraphModule, node: fx.Node, spend: Callable[[], bool], site: str
    ) -> list[Rewrite]:
        """Replace a node by its decomposition if ops cover all of it. Partly eager, it would be slower."""
        original: Any = module.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        if node.op == "call_module":
            is_open = not graphs.has_hooks(original) and not type(original).__module__.startswith("torch.")
            decomposition, name = original if is_open else None, type(original).__name__
        else:
            known = self._decompositions if node.op == "call_function" else {}
            decomposition, name = known.get(_key_of(original)), function_name(original)
        if decomposition is None or self.fuel == 0:
            return []
        try:
            parts = tracing.trace_call(decomposition, node)
            tracing.inline_wrappers(parts)
            tracing.add_examples(parts, example(node.all_input_nodes))
        except Exception as error:
            if node.op == "call_module":  # nobody promised that its forward can be traced
                return []
            error.add_note(f"This is the decomposition of {name}, which torch.fx must be able to trace.")
            raise
        site = site or call_site(node)
        inner = self._rewrite(parts, lambda: True, site)
        called = [op.name for step in parts.graph.nodes if (op := op_of(step))]
        names = (*(op for rewrite in inner for op in rewrite.ops), *called)
        if not (names and self._runs_whole(parts, node) and spend()):
            return []
        with node.graph.inserting_before(node):
            target = as_target(_unless_spent(parts, original, node), "_".join(names))
            call = node.graph.call_function(target, tuple(node.all_input_nodes))
        call.meta = node.meta
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)
        return [Rewrite(names, name, site)]

    def _runs_whole(self, parts: fx.GraphModule, node: fx.Node) -> bool:
        def runs(step: fx.Node) -> bool:
            is_bookkeeping = name_of(step) in _VIEWS or (name_of(step) and not tensors_in(example(step)))
            return bool(is_bookkeeping) or is_stand_in(step) or op_of(step) in self.ops

        ours, theirs = tensors_in(example(parts.graph.output_node().args)), tensors_in(example(node))
        whole = all(runs(step) for step in parts.graph.nodes if step.op.startswith("call_"))
        return whole and len(ours) == len(theirs) and all(map(alike, ours, theirs))


def _key_of(target: Any) -> Any:
    """One key for an operator's overloads and the `custom_op` that made it."""
    target = graphs.operator_of(target) if isinstance(target, torch.library.CustomOpDef) else target
    return getattr(target, "overloadpacket", target)


def _unless_spent(parts: fx.GraphModule, original: Callable[..., Any], node: fx.Node) -> Callable[..., Any]:
    """A function that runs `parts`, or `original` when a bisection has no fuel left."""
    sources, arguments = node.all_input_nodes, (node.args, node.kwargs)

    def call(*values: Any) -> Any:
        if not substitutions.is_out_of_fuel():
            return parts.forward(*values)
        args, kwargs = fx.node.map_arg(arguments, dict(zip(sources, values, strict=True)).__getitem__)
        return original(*args, **kwargs)

    return call


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graph and its subgraphs, which shares parameters, buffers and other modules."""
    shared: list[object] = [*module.parameters(), *module.buffers()]
    shared += [each for each in module.modules() if not isinstance(each, fx.GraphModule)]
    return copy.deepcopy(module, {id(each): each for each in shared})
