"""The plain convolution: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.common.products import without_autocast
from opbench.ops.convolution import autograd
from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.backends import register_algorithms
from opbench.ops.convolution.batching import Folding
from opbench.ops.convolution.factory import LAYOUT_VARIANT, Layer, factory
from opbench.ops.convolution.geometry import Geometry, Pair, geometry, measured_by, require_bias


@factory
def inputs(layer: Layer) -> tuple[Any, ...]:
    return layer.x(), layer.weight(), layer.bias()


def _measure(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Geometry:
    sizes = geometry(x.shape, weight.shape, *window)
    require_bias(None if bias is None else bias.shape, sizes)
    return sizes


@op(
    inputs=inputs,
    variants=LAYOUT_VARIANT,
    **measured_by(_measure),
)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d` of a batch of images. The result has the dtype of `x`."""
    sizes = _measure(x, weight, bias, stride, padding, dilation, groups)
    return exact_convolution(sizes, x, weight, bias)


def exact_convolution(sizes: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In at least float32, and rounded once."""
    with without_autocast(x):
        wide = torch.conv2d(
            widened(x), widened(weight), None if bias is None else widened(bias), *sizes.window
        )
    return wide.to(x.dtype)


@conv2d.register_batch_rule
def _batched(
    info: Any, in_dims: Any, x: Tensor, weight: Tensor, bias: Any, *window: Any
) -> tuple[Tensor, int]:
    folding = Folding(info.batch_size, x, weight, bias, in_dims[:3], window)
    return folding.unfolded(conv2d(folding.x, folding.weight, folding.bias, *folding.window))


def _run(algorithm: Algorithm, sizes: Geometry, x: Tensor, weight: Tensor, bias: Any, *_: Any) -> Tensor:
    return autograd.convolve(algorithm, sizes, x, weight, bias)


def _gradients(upstream: Tensor, x: Tensor, weight: Tensor, bias: Any, *window: Any) -> tuple[Any, ...]:
    needed = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
    return autograd.gradients(_measure(x, weight, bias, *window), upstream, x, weight, needed)


register_algorithms(conv2d, _run, _measure, gradients=_gradients)
register_torch_compile(conv2d)
