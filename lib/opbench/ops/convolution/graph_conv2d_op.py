"""A convolution followed by a serialised chain of pointwise steps: the op, its inputs and its backends."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.common.backends import register_native
from opbench.ops.convolution import chain
from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.backends import register_algorithms, vendor_checker
from opbench.ops.convolution.batching import Folding
from opbench.ops.convolution.conv2d_op import convolve, exact_convolution, native_objection
from opbench.ops.convolution.factory import LAYOUT_VARIANT, Layer, factory
from opbench.ops.convolution.geometry import Geometry, Pair, geometry, measured_by, require_broadcast


@factory
def inputs(layer: Layer) -> tuple[Any, ...]:
    """A scale for each filter, a residual and an activation."""
    operands = [layer.bias()[:, None, None], layer.result()]
    return layer.x(), layer.weight(), "mul($0); add($1); mul(0.5); silu", operands


def _measure(x: Tensor, weight: Tensor, graph: str, operands: Sequence[Tensor], *window: Any) -> Geometry:
    sizes = geometry(x.shape, weight.shape, *window)
    if not isinstance(operands, (list, tuple)) or not all(isinstance(each, Tensor) for each in operands):
        raise TypeError("operands must be a list of tensors; numbers go in the graph")
    chain.parse(graph, len(operands))
    for index, operand in enumerate(operands):
        require_broadcast(f"operand ${index}", operand.shape, sizes)
    return sizes


@op(inputs=inputs, variants=LAYOUT_VARIANT, **measured_by(_measure))
def graph_conv2d(
    x: Tensor,
    weight: Tensor,
    graph: str,
    operands: Sequence[Tensor] = (),
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d(x, weight)`, then the steps of `graph`, such as "mul(0.5); add($0); relu".

    `$0` is `operands[0]`, which broadcasts to the result. The convolution is rounded to the dtype of `x`,
    as the vendors' libraries give it. The steps round once, to that dtype too.
    """
    sizes = _measure(x, weight, graph, operands, stride, padding, dilation, groups)
    return _finish(exact_convolution(sizes, x, weight), graph, operands)


def _finish(convolved: Tensor, graph: str, operands: Sequence[Tensor]) -> Tensor:
    steps = chain.parse(graph, len(operands))
    return chain.apply(steps, widened(convolved), [widened(each) for each in operands]).to(convolved.dtype)


@graph_conv2d.register_batch_rule
def _batched(
    info: Any, in_dims: Any, x: Tensor, weight: Tensor, graph: str, operands: Any, *window: Any
) -> tuple[Tensor, int]:
    folding = Folding(info.batch_size, x, weight, None, (*in_dims[:2], None), window)
    operands = [folding.operand(f"operand ${i}", each, in_dims[3][i]) for i, each in enumerate(operands)]
    return folding.unfolded(graph_conv2d(folding.x, folding.weight, graph, operands, *folding.window))


def _run(
    algorithm: Algorithm, sizes: Geometry, x: Tensor, weight: Tensor, graph: str, operands: Any, *_: Any
) -> Tensor:
    return _finish(convolve(algorithm, sizes, x, weight), graph, operands)


def _native(x: Tensor, weight: Tensor, graph: str, operands: Sequence[Tensor], *window: Any) -> Tensor:
    convolved = functional.conv2d(x, weight, None, *window)
    return chain.apply(chain.parse(graph, len(operands)), convolved, operands)


_NATIVE_DEVIATIONS = {
    "values.large_mean": "each step rounds to 16 bits, which an activation's exponential tail magnifies"
}
register_algorithms(graph_conv2d, _run, _measure)
register_torch_compile(graph_conv2d)
register_native(graph_conv2d, _native, vendor_checker(_measure), native_objection, _NATIVE_DEVIATIONS)
