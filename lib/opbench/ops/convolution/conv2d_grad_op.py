"""A convolution's two gradients. They are ops of their own, so each is checked, timed and tuned apart."""

from typing import Any

from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from opbench.dispatch import op
from opbench.ops.common.arguments import widened
from opbench.ops.common.backends import register_native
from opbench.ops.common.products import MOST_TERMS, library_dtype, without_autocast
from opbench.ops.convolution.algorithms import Algorithm
from opbench.ops.convolution.backends import register_algorithms, vendor_checker
from opbench.ops.convolution.factory import LAYOUT_VARIANT, Layer, factory
from opbench.ops.convolution.geometry import Geometry, Pair, geometry, measured_by, pair, require_groups


@factory
def input_grad_inputs(layer: Layer) -> tuple[Any, ...]:
    return layer.result(), layer.weight(), layer.sizes.x[2:]


@factory
def filter_grad_inputs(layer: Layer) -> tuple[Any, ...]:
    return layer.result(), layer.x(), layer.sizes.weight[2:]


def _measure_input_grad(upstream: Tensor, weight: Tensor, input_size: Pair, *window: Any) -> Geometry:
    groups = window[3]
    _require_images(upstream, weight, groups)
    x = (upstream.shape[0], weight.shape[1] * groups, *pair("input_size", input_size, 1))
    return _giving(upstream, geometry(x, weight.shape, *window))


def _measure_filter_grad(upstream: Tensor, x: Tensor, kernel_size: Pair, *window: Any) -> Geometry:
    groups = window[3]
    _require_images(upstream, x, groups)
    weight = (upstream.shape[1], x.shape[1] // groups, *pair("kernel_size", kernel_size, 1))
    return _giving(upstream, geometry(x.shape, weight, *window))


def _require_images(upstream: Tensor, other: Tensor, groups: int) -> None:
    if upstream.ndim != 4 or other.ndim != 4:
        raise ValueError(f"needs 4-dimensional tensors, not {tuple(upstream.shape)} and {tuple(other.shape)}")
    require_groups(groups)


def _giving(upstream: Tensor, sizes: Geometry) -> Geometry:
    if tuple(upstream.shape) != sizes.result:
        raise ValueError(f"upstream {tuple(upstream.shape)} must have the result's shape, {sizes.result}")
    return sizes


@op(
    inputs=input_grad_inputs,
    variants=LAYOUT_VARIANT,
    constants=("upstream", "weight"),
    **measured_by(_measure_input_grad),
)
def conv2d_input_grad(
    upstream: Tensor,
    weight: Tensor,
    input_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d` for an `x` whose height and width are `input_size`."""
    sizes = _measure_input_grad(upstream, weight, input_size, stride, padding, dilation, groups)
    with without_autocast(upstream):
        gradient = conv2d_input(sizes.x, widened(weight), widened(upstream), *sizes.window)
    return gradient.to(upstream.dtype)


@op(
    inputs=filter_grad_inputs,
    variants=LAYOUT_VARIANT,
    constants=("upstream", "x"),
    **measured_by(_measure_filter_grad),
)
def conv2d_filter_grad(
    upstream: Tensor,
    x: Tensor,
    kernel_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv2d` for a `weight` whose height and width are `kernel_size`."""
    sizes = _measure_filter_grad(upstream, x, kernel_size, stride, padding, dilation, groups)
    with without_autocast(upstream):
        gradient = conv2d_weight(widened(x), sizes.weight, widened(upstream), *sizes.window)
    return gradient.to(upstream.dtype)


def _native_input_grad(upstream: Tensor, weight: Tensor, input_size: Pair, *window: Any) -> Tensor:
    shape = (upstream.shape[0], weight.shape[1] * window[3], *pair("input_size", input_size, 1))
    return conv2d_input(shape, weight, upstream, *window)


def _native_filter_grad(upstream: Tensor, x: Tensor, kernel_size: Pair, *window: Any) -> Tensor:
    shape = (upstream.shape[1], x.shape[1] // window[3], *pair("kernel_size", kernel_size, 1))
    return conv2d_weight(x, shape, upstream, *window)


def filter_grad_objection(upstream: Tensor, *rest: Any) -> str | None:
    if len(upstream) > MOST_TERMS and library_dtype(upstream) is not upstream.dtype:
        return f"on this CPU, it adds up a filter's gradient in 16 bits: too coarse past {MOST_TERMS} images"
    return None


# Forward-only, so that second derivatives come from the references.
register_algorithms(conv2d_input_grad, Algorithm.input_grad, _measure_input_grad, backward=False)
register_native(conv2d_input_grad, _native_input_grad, vendor_checker(_measure_input_grad), backward=False)
register_algorithms(
    conv2d_filter_grad,
    Algorithm.filter_grad,
    _measure_filter_grad,
    backward=False,
    vendor_deviations={"values.nan": "in bfloat16 and channels-last, oneDNN spreads a NaN to further taps"},
)
register_native(
    conv2d_filter_grad,
    _native_filter_grad,
    vendor_checker(_measure_filter_grad),
    filter_grad_objection,
    backward=False,
)
