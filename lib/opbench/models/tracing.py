"""Prepare FX graphs for matching: add fake example values, inline thin modules, trace single calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import functional

from opbench._compat.dispatcher import FakeTensorMode
from opbench._compat.graphs import detect_fake_mode, has_hooks
from opbench.dispatch import torch_state


def has_examples(module: fx.GraphModule) -> bool:
    """Whether the nodes hold example values, as those of torch.compile, torch.export and make_fx do."""
    return any({"example_value", "val"} & node.meta.keys() for node in module.graph.nodes)


def add_examples(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Put a fake tensor on each node. It computes nothing, and leaves the module's buffers alone."""
    mode = detect_fake_mode(inputs) or FakeTensorMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(v) if type(v) in (Tensor, nn.Parameter) else v for v in inputs]
    with torch_state.lenient(mode), torch.no_grad():
        _FakePropagation(module, mode).propagate_dont_convert_inputs(*fakes)


class _FakePropagation(FakeTensorProp):
    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        inner, mode = self.fetch_attr(target), detect_fake_mode()
        state = {name: mode.from_tensor(buffer) for name, buffer in inner.named_buffers()}
        return torch.func.functional_call(inner, state, args, kwargs)


def inline_wrappers(module: fx.GraphModule) -> None:
    """Replace calls of nn.SiLU and nn.RMSNorm, which symbolic tracing leaves whole, by their functions."""
    graph = module.graph
    for node in list(graph.nodes):
        inner = module.get_submodule(node.target) if node.op == "call_module" else None
        if inner is None or len(node.args) != 1 or has_hooks(inner):
            continue
        with graph.inserting_before(node):
            if type(inner) is nn.SiLU and not inner.inplace:
                opened = graph.call_function(functional.silu, node.args)
            elif type(inner) is nn.RMSNorm and inner.weight is not None:
                weight = graph.get_attr(f"{node.target}.weight")
                args = (*node.args, inner.normalized_shape, weight, inner.eps)
                opened = graph.call_function(functional.rms_norm, args)
            else:
                continue
        opened.meta = node.meta
        node.replace_all_uses_with(opened)
        graph.erase_node(node)


def trace_call(function: Any, node: fx.Node) -> fx.GraphModule:
    """Trace `function` on the node's arguments, into a graph that takes the node's input nodes."""
    holder = _NodeAsModule(function, node)
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # or a buffer that it updates would really be written
    graph = tracer.trace(holder)
    # One list went in. Give each item a placeholder of its own.
    (packed,) = graph.find_nodes(op="placeholder")
    with graph.inserting_before(packed):
        for item in sorted(packed.users, key=lambda user: user.args[1]):
            item.replace_all_uses_with(graph.placeholder(f"input_{item.args[1]}"))
            graph.erase_node(item)
    graph.erase_node(packed)
    return fx.GraphModule(holder, graph)


class _NodeAsModule(nn.Module):
    def __init__(self, function: Any, node: fx.Node) -> None:
        super().__init__()
        self.function, self.node = function, node

    def forward(self, packed: Any) -> Any:
        values = {source: packed[index] for index, source in enumerate(self.node.all_input_nodes)}
        args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        return getattr(self.function, "forward", self.function)(*args, **kwargs)
