"""Make any captured graph look alike: fake example values on its nodes, and thin modules opened."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.nn import functional

from opbench.dispatch import torch_state
from opbench.models.nodes import has_hooks


def has_examples(module: fx.GraphModule) -> bool:
    """Graphs of torch.compile, torch.export and make_fx have them."""
    return any({"example_value", "val"} & node.meta.keys() for node in module.graph.nodes)


def add_examples(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Runs nothing for real, and leaves the module's buffers alone."""
    mode = detect_fake_mode(inputs) or FakeTensorMode(allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(v) if type(v) in (Tensor, nn.Parameter) else v for v in inputs]
    with torch_state.lenient(mode), torch.no_grad():
        _Examples(module, mode).propagate_dont_convert_inputs(*fakes)


class _Examples(FakeTensorProp):
    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        inner = self.fetch_attr(target)
        state: dict[str, Any] = {
            name: self._mode.from_tensor(buffer) for name, buffer in inner.named_buffers()
        }
        return torch.func.functional_call(inner, state, args, kwargs)


def open_wrappers(module: fx.GraphModule) -> None:
    """Symbolic tracing leaves these modules whole. Each is one function call, so write that."""
    graph = module.graph
    for node in list(graph.nodes):
        if (
            node.op != "call_module"
            or len(node.args) != 1
            or has_hooks(inner := module.get_submodule(node.target))
        ):
            continue
        with graph.inserting_before(node):
            if type(inner) is nn.SiLU and not inner.inplace:
                opened = graph.call_function(functional.silu, node.args)
            elif type(inner) is nn.RMSNorm and inner.weight is not None:
                weight = graph.get_attr(f"{node.target}.weight")
                opened = graph.call_function(
                    functional.rms_norm, (*node.args, inner.normalized_shape, weight, inner.eps)
                )
            else:
                continue
        opened.meta = node.meta
        node.replace_all_uses_with(opened)
        graph.erase_node(node)


def trace_call(function: Any, node: fx.Node) -> fx.GraphModule:
    """`function` on the node's arguments, as a graph that takes the node's input nodes."""
    holder = _Call(function, node)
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


class _Call(nn.Module):
    def __init__(self, function: Any, node: fx.Node) -> None:
        super().__init__()
        self.function, self.node = function, node

    def forward(self, packed: Any) -> Any:
        values = {source: packed[index] for index, source in enumerate(self.node.all_input_nodes)}
        args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        return getattr(self.function, "forward", self.function)(*args, **kwargs)
