"""A convolution with its scales, side input, bias and activation: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.jit import register_torch_compile
from opbench.ops.common.arguments import widened
from opbench.ops.common.backends import register_native
from opbench.ops.common.products import ACTIVATIONS, activation_named
from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.backends import register_algorithms, vendor_checker
from opbench.ops.convolution.batching import Folding
from opbench.ops.convolution.conv2d_op import convolve, exact_convolution, native_objection
from opbench.ops.convolution.factory import LAYOUT_VARIANT, Layer, factory
from opbench.ops.convolution.geometry import (
    Geometry,
    Pair,
    geometry,
    measured_by,
    require_bias,
    require_broadcast,
)


@factory
def inputs(layer: Layer) -> tuple[Any, ...]:
    return layer.x(), layer.weight(), layer.bias(), layer.result(), 0.75, 1.5, "relu"


def _measure(
    x: Tensor, weight: Tensor, bias: Any, side: Any, conv_scale: float, side_scale: float, activation: str,
    *window: Any,
) -> Geometry:  # fmt: skip
    sizes = geometry(x.shape, weight.shape, *window)
    require_bias(None if bias is None else bias.shape, sizes)
    require_broadcast("side", () if side is None else side.shape, sizes)
    activation_named(activation)
    for name, scale in (("conv_scale", conv_scale), ("side_scale", side_scale)):
        if not isinstance(scale, (int, float, torch.SymFloat)):
            raise TypeError(f"{name} must be a Python number, not {type(scale).__name__}")
    return sizes


@op(inputs=inputs, variants=LAYOUT_VARIANT, **measured_by(_measure))
def fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    side: Tensor | None = None,
    conv_scale: float = 1.0,
    side_scale: float = 1.0,
    activation: str = "none",
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`activation(conv_scale * conv2d(x, weight) + side_scale * side + bias)`, in the dtype of `x`.

    The convolution is rounded to that dtype, as the vendors' libraries give it. What follows rounds once.
    """
    window = (stride, padding, dilation, groups)
    sizes = _measure(x, weight, bias, side, conv_scale, side_scale, activation, *window)
    total = conv_scale * widened(exact_convolution(sizes, x, weight))
    if side is not None:
        total = total + side_scale * widened(side)
    if bias is not None:
        total = total + widened(bias)[:, None, None]
    return ACTIVATIONS[activation](total).to(x.dtype)


@fused_conv2d.register_batch_rule
def _batched(
    info: Any, in_dims: Any, x: Tensor, weight: Tensor, bias: Any, side: Any, *options: Any
) -> tuple[Tensor, int]:
    epilogue, window = options[:3], options[3:]
    folding = Folding(info.batch_size, x, weight, bias, in_dims[:3], window)
    side = None if side is None else folding.operand("side", side, in_dims[3])
    result = fused_conv2d(folding.x, folding.weight, folding.bias, side, *epilogue, *folding.window)
    return folding.unfolded(result)


def _run(
    algorithm: Algorithm, sizes: Geometry, x: Tensor, weight: Tensor, bias: Any, side: Any,
    conv_scale: float, side_scale: float, activation: str, *_: Any,
) -> Tensor:  # fmt: skip
    """Convolve, then apply the rest in place, since that result is this call's own."""
    total = convolve(algorithm, sizes, x, weight).float()
    if conv_scale != 1:
        total.mul_(conv_scale)
    if side is not None:
        total.add_(side, alpha=side_scale)
    if bias is not None:
        total.add_(bias[:, None, None])
    return (total.relu_() if activation == "relu" else ACTIVATIONS[activation](total)).to(x.dtype)


def _native(x: Tensor, weight: Tensor, bias: Any, side: Any, *options: Any) -> Tensor:
    conv_scale, side_scale, activation, *window = options
    if conv_scale == 1:
        total = functional.conv2d(x, weight, bias, *window)
    else:
        total = conv_scale * functional.conv2d(x, weight, None, *window)
        total = total if bias is None else total + bias[:, None, None]
    return ACTIVATIONS[activation](total if side is None else total.add(side, alpha=side_scale))


register_algorithms(fused_conv2d, _run, _measure)
register_torch_compile(fused_conv2d)
register_native(fused_conv2d, _native, vendor_checker(_measure), native_objection)
