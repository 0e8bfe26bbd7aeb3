"""The plain convolution: the op, its inputs and its backends."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.executors import Differentiable
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import is_trained, widened
from opbench.ops.common.backends import register_native
from opbench.ops.common.products import without_autocast
from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.backends import register_algorithms, vendor_checker
from opbench.ops.convolution.batching import Folding
from opbench.ops.convolution.conv2d_grad_op import (
    conv2d_filter_grad,
    conv2d_input_grad,
    filter_grad_objection,
)
from opbench.ops.convolution.factory import LAYOUT_VARIANT, Layer, factory
from opbench.ops.convolution.geometry import Geometry, Pair, geometry, measured_by, require_bias


@factory
def inputs(layer: Layer) -> tuple[Any, ...]:
    return layer.x(), layer.weight(), layer.bias()


def _measure(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Geometry:
    sizes = geometry(x.shape, weight.shape, *window)
    require_bias(None if bias is None else bias.shape, sizes)
    return sizes


@op(inputs=inputs, variants=LAYOUT_VARIANT, **measured_by(_measure))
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
    """Convolve in at least float32, and round once."""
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


def _gradient(upstream: Tensor, x: Tensor, weight: Tensor, bias: Any, *window: Any) -> tuple[Any, ...]:
    """Call the two gradient ops, each of which is dispatched by itself."""
    return (
        conv2d_input_grad(upstream, weight, x.shape[2:], *window) if x.requires_grad else None,
        conv2d_filter_grad(upstream, x, weight.shape[2:], *window) if weight.requires_grad else None,
        upstream.sum((0, 2, 3)) if bias is not None and bias.requires_grad else None,
    )


def convolve(algorithm: Algorithm, sizes: Geometry, x: Tensor, weight: Tensor) -> Tensor:
    """Convolve by one algorithm and this op's gradient rule, as the first step of a fused op."""
    if is_trained(x, weight):
        return _differentiable(algorithm)(x, weight, None, *sizes.window)
    return algorithm.forward(sizes, x, weight, None)


@functools.cache
def _differentiable(algorithm: Algorithm) -> Differentiable:
    def kernel(*args: Any) -> Tensor:
        return algorithm.forward(_measure(*args), *args)

    return Differentiable(kernel, _gradient, conv2d.__wrapped__)  # type: ignore[attr-defined]


def native_objection(x: Tensor, weight: Tensor, *rest: Any) -> str | None:
    return filter_grad_objection(x) if is_trained(weight) else None


def _native(*args: Any) -> Tensor:
    return functional.conv2d(*args)


register_algorithms(conv2d, Algorithm.forward, _measure, gradient=_gradient)
register_torch_compile(conv2d)
register_native(conv2d, _native, vendor_checker(_measure), native_objection)
