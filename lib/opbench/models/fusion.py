"""The fusion executor: it rewrites a captured graph so that ops serve what they can of it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from opbench import ops as builtin
from opbench.dispatch import OpsProxy, substitutions
from opbench.dispatch.executors.executor import Executor, require_op
from opbench.dispatch.replacing import function_name, takeovers
from opbench.models import capturing, patterns
from opbench.models.matching import Matcher, Pattern, alike, fits
from opbench.models.nodes import as_target, call_site, example, has_hooks, is_stand_in, name_of, op_of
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
    """Use it as `torch.compile(model, backend=FusionExecutor())`, or call `rewrite` on an FX graph.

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
        self._then = None if then is None else torch._dynamo.lookup_backend(then)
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

        def add(spelling: F) -> F:
            self._patterns.append(Pattern(op, spelling, when))
            self._ops.append(op)
            return spelling

        return add

    def decomposition(self, target: Callable[..., Any]) -> Callable[[F], F]:
        """Decorator for a function that computes `target`, such as a custom operator, from smaller steps."""
        if not callable(target):
            raise TypeError(f"a decomposition is of a function or an operator, not {target!r}")

        def add(function: F) -> F:
            self._decompositions[_whole(target)] = function
            return function

        return add

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
        self._rewrite_all(module, example_inputs)
        if options and self._then is torch._dynamo.lookup_backend("inductor"):  # it takes these as its config
            inductor = torch._TorchCompileInductorWrapper(options.get("mode"), options.get("options"), None)
            return inductor(module, list(example_inputs))
        return self._then(module, list(example_inputs), **options) if self._then else module.forward

    def rewrite(self, module: fx.GraphModule, example_inputs: Sequence[Any] | None = None) -> fx.GraphModule:
        """A rewritten copy that shares the parameters. A graph of `symbolic_trace` needs `example_inputs`."""
        if not isinstance(module, fx.GraphModule):
            raise TypeError(f"expected a torch.fx.GraphModule, not {type(module).__name__}")
        if example_inputs is None and not capturing.has_examples(module):
            raise ValueError("this graph records no shapes or dtypes, so it needs example_inputs")
        rewritten = _copied(module)
        self._rewrite_all(
            rewritten, [example_inputs] if isinstance(example_inputs, Tensor) else example_inputs
        )
        return rewritten

    def _rewrite_all(self, module: fx.GraphModule, example_inputs: Sequence[Any] | None) -> None:
        if example_inputs is not None and not capturing.has_examples(module):
            capturing.open_wrappers(module)
            capturing.add_examples(module, example_inputs)
        self.rewrites += self._rewrite(module, self._spend)
        for inner in module.children():  # the bodies of checkpoints and the like
            if isinstance(inner, fx.GraphModule):
                self._rewrite_all(inner, None)

    def _rewrite(self, module: fx.GraphModule, spend: Callable[[], bool], site: str = "") -> list[Rewrite]:
        allowed = self.ops
        matcher = Matcher(self._patterns, takeovers(dict.fromkeys([*allowed, builtin.rmsnorm])))

        def largest(node: fx.Node) -> Region | None:
            regions = (
                Region(match) for match in matcher.matches(node) if match.op in allowed and fits(match)
            )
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
                made.append(
                    Rewrite((region.match.op.name,), region.match.in_place_of, site or call_site(node))
                )
                region.replace(made[-1].call_site)
        module.graph.lint()
        module.recompile()
        return made

    def _claim_decomposed(
        self, module: fx.GraphModule, node: fx.Node, spend: Callable[[], bool], site: str
    ) -> list[Rewrite]:
        """All of its decomposition or none: half of one would only trade a tuned kernel for eager steps."""
        original: Any = module.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        if node.op == "call_module":
            is_open = not has_hooks(original) and not type(original).__module__.startswith("torch.")
            decomposition, name = original if is_open else None, type(original).__name__
        else:
            decomposition = self._decompositions.get(_whole(original)) if node.op == "call_function" else None
            name = function_name(original)
        if decomposition is None or self.fuel == 0:
            return []
        try:
            parts = capturing.trace_call(decomposition, node)
            capturing.open_wrappers(parts)
            capturing.add_examples(parts, example(node.all_input_nodes))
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
            target = as_target(_either(parts, original, node), "_".join(names))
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


def _whole(target: Any) -> Any:
    """One key for an operator's overloads and the `custom_op` that made it."""
    target = getattr(target, "_opoverload", target)
    return getattr(target, "overloadpacket", target)


def _either(parts: fx.GraphModule, original: Callable[..., Any], node: fx.Node) -> Callable[..., Any]:
    """Runs the parts, unless a bisection has no fuel left for them."""
    sources, arguments = node.all_input_nodes, (node.args, node.kwargs)

    def call(*values: Any) -> Any:
        if not substitutions.is_out_of_fuel():
            return parts.forward(*values)
        args, kwargs = fx.node.map_arg(arguments, dict(zip(sources, values, strict=True)).__getitem__)
        return original(*args, **kwargs)

    return call


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """Of the graph and its subgraphs alone."""
    shared: list[object] = [*module.parameters(), *module.buffers()]
    shared += [each for each in module.modules() if not isinstance(each, fx.GraphModule)]
    return copy.deepcopy(module, {id(each): each for each in shared})
