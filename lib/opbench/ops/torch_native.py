"""PyTorch's own functions as the backend `torch_native`, called in the inputs' dtype as a user would."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from opbench.dispatch import OpsProxy
from opbench.dispatch.backend import NATIVE, needs_gradient
from opbench.ops.attention.sdpa_kernels import rows_are_aligned
from opbench.ops.common.gpu import ceil_div
from opbench.ops.common.products import ACTIVATIONS, library_dtype, without_autocast
from opbench.ops.convolution import chain
from opbench.ops.convolution.geometry import Pair, pair
from opbench.ops.quantised.operands import as_matrix

_MOST_ROWS = 4096  # times a loss of 16 is the end of float16's range
_MOST_TERMS = 64  # of a sum in 16 bits that stays within what rounding explains

_autocast_is_on = torch._C._is_any_autocast_enabled


def register_native(*proxies: OpsProxy) -> None:
    for proxy in proxies:
        native = _NATIVES[proxy.name]
        like = proxy._table()[native.like]
        proxy.register_lazy(
            NATIVE,
            functools.partial(_load, native.run),
            checker=functools.partial(_accepts, like.checker, native.objection),
            static_checker=True,
            backward=like.backward,
            deviations=native.deviations,
        )


@dataclass(frozen=True)
class _Native:
    run: Callable[..., Any]
    like: str  # the backend whose checker knows the op's valid arguments
    objection: Callable[..., str | None] | None = None  # why PyTorch does not take some of those
    deviations: Mapping[str, str] = field(default_factory=dict)


def _load(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def in_the_inputs_dtype(*args: Any, **kwargs: Any) -> Any:
        if not _autocast_is_on():
            return run(*args, **kwargs)
        with without_autocast(next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))):
            return run(*args, **kwargs)

    return in_the_inputs_dtype


def _accepts(valid: Any, objection: Any, /, *args: Any, **kwargs: Any) -> bool | str:
    if (answer := valid(*args, **kwargs)) is not True:
        return answer
    return (objection and objection(*args, **kwargs)) or True


def _trains_in_16_bits_on_the_cpu(x: Tensor, *trained: Tensor | None) -> bool:
    return x.is_cpu and x.itemsize == 2 and needs_gradient(trained)


def _rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _add_rmsnorm(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    total = residual + x
    return total, functional.rms_norm(total, weight.shape, weight, eps)


def _layernorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def _layernorm_objection(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> str | None:
    if _trains_in_16_bits_on_the_cpu(x, weight, bias):
        return "on the CPU, layer_norm adds up the gradients of weight and bias in 16 bits"
    if x.is_cuda and weight.dtype != x.dtype:
        return "on a GPU, layer_norm needs a weight of the dtype of x"
    return None


def _silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.split([gate.shape[-1] // 2] * 2, dim=-1)
    return functional.silu(gate) * up


def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    if logits.ndim != 2:  # PyTorch takes the classes from the second dimension
        loss = _cross_entropy(as_matrix(logits), target.flatten(), ignore_index, reduction)
        return loss.view(target.shape) if reduction == "none" else loss
    return functional.cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction=reduction)


def _cross_entropy_objection(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> str | None:
    if (
        logits.is_cpu
        and logits.dtype is torch.float16
        and reduction == "mean"
        and target.numel() > _MOST_ROWS
    ):
        return f"on the CPU, a float16 sum of more than {_MOST_ROWS} losses can overflow before it is divided"
    return None


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if query.is_cuda:  # PyTorch would hand its fused kernels rows that they cannot read
        query, key, value = (
            t if rows_are_aligned(t) else t.clone(memory_format=torch.contiguous_format)
            for t in (query, key, value)
        )
    if attn_mask is not None and attn_mask.ndim < 2:
        attn_mask = attn_mask.expand(query.shape[2], key.shape[2])
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


def _sdpa_objection(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> str | None:
    if not _trains_in_16_bits_on_the_cpu(query, key, value):
        return None
    # A key's gradient gets a term from each block of queries, in each head that shares it.
    seq = query.shape[2]
    blocks = ceil_div(seq, 256 if seq >= 768 else 64 if seq >= 192 else 32)
    if (terms := blocks * query.shape[1] // key.shape[1]) > _MOST_TERMS:
        return f"on the CPU, it adds up a group's gradients in 16 bits: too coarse for {terms} terms"
    return None


def _fused_matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    return ACTIVATIONS[activation](functional.linear(a, b.T, bias))


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    return functional.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _conv2d_input_grad(
    upstream: Tensor,
    weight: Tensor,
    input_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    shape = (upstream.shape[0], weight.shape[1] * groups, *pair("input_size", input_size, 1))
    return grad.conv2d_input(shape, weight, upstream, stride, padding, dilation, groups)


def _conv2d_filter_grad(
    upstream: Tensor,
    x: Tensor,
    kernel_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    shape = (upstream.shape[1], x.shape[1] // groups, *pair("kernel_size", kernel_size, 1))
    return grad.conv2d_weight(x, shape, upstream, stride, padding, dilation, groups)


def _fused_conv2d(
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
    if conv_scale == 1:
        total = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    else:
        total = conv_scale * functional.conv2d(x, weight, None, stride, padding, dilation, groups)
        total = total if bias is None else total + bias[:, None, None]
    return ACTIVATIONS[activation](total if side is None else total.add(side, alpha=side_scale))


def _graph_conv2d(
    x: Tensor,
    weight: Tensor,
    graph: str,
    operands: Sequence[Tensor] = (),
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    convolved = functional.conv2d(x, weight, None, stride, padding, dilation, groups)
    return chain.apply(chain.parse(graph, len(operands)), convolved, operands)


def _convolution_objection(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> str | None:
    return _filter_grad_objection(x) if needs_gradient(weight) else None


def _filter_grad_objection(upstream: Tensor, *rest: Any, **options: Any) -> str | None:
    if len(upstream) > _MOST_TERMS and library_dtype(upstream) is not upstream.dtype:
        return f"on this CPU, it adds up a filter's gradient in 16 bits: too coarse past {_MOST_TERMS} images"
    return None


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> Tensor:
    rows, columns = as_matrix(a).contiguous(), b.T.contiguous().T
    scale_a, scale_b = scale_a.reshape(-1, 1).float(), scale_b.reshape(1, -1).float()
    if a.dtype == torch.int8:
        result = torch._int_mm(rows, columns) * scale_a * scale_b
        result = (result if bias is None else result + bias).to(out_dtype)
    else:
        if scale_a.numel() > 1 or scale_b.numel() > 1:  # both are per tensor, or neither is
            scale_a, scale_b = scale_a.expand(len(rows), 1), scale_b.expand(1, b.shape[1])
        bias = None if bias is None else bias.contiguous()
        result = torch._scaled_mm(
            rows, columns, scale_a.contiguous(), scale_b.contiguous(), bias, out_dtype=out_dtype
        )
    return result.view(*a.shape[:-1], b.shape[1])


def _scaled_mm_objection(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> str | None:
    if not (a.numel() and b.numel()):
        return "needs tensors that are not empty"
    if a.dtype == torch.int8:
        if a.is_cuda and (a.shape[:-1].numel() <= 16 or b.shape[0] % 8 or b.shape[1] % 8):
            return "on a GPU, _int_mm needs more than 16 rows, and k and n in multiples of 8"
        return None
    if bias is not None and (bias.dtype != out_dtype or out_dtype.itemsize > 2):
        return "_scaled_mm adds a bias only to a 16-bit result of the same dtype"
    if a.is_cuda and (b.shape[0] % 16 or b.shape[1] % 16):
        return "on a GPU, _scaled_mm needs k and n in multiples of 16"
    if a.is_cuda and scale_a.numel() * scale_b.numel() > 1 and out_dtype != torch.bfloat16:
        return "on a GPU, _scaled_mm with a scale for each row needs a bfloat16 result"
    return None


# Timing allows no deviation. So what PyTorch gets wrong on ordinary values is declined above, and these are
# only what the validator's other probes find.
_CROSS_ENTROPY_DEVIATIONS = dict.fromkeys(
    ("shape.odd", "shape.block", "shape.long", "shape.mixed", "shape.given"),
    "a 16-bit mean's backward rounds 1 / rows, which biases every gradient alike",
)
_GRAPH_DEVIATIONS = {
    "values.large_mean": "each step rounds to 16 bits, which an activation's exponential tail magnifies"
}
_SDPA_DEVIATIONS = {
    "values.nan": "on the CPU, a query whose scores are all NaN gives zeros",
    "values.huge": "backward takes the weights from a float32 log-sum-exp, too coarse for huge scores",
}

_NATIVES = {
    "rmsnorm": _Native(_rmsnorm, "triton"),
    "add_rmsnorm": _Native(_add_rmsnorm, "triton"),
    "layernorm": _Native(_layernorm, "triton", _layernorm_objection),
    "silu_and_mul": _Native(_silu_and_mul, "triton"),
    "cross_entropy": _Native(_cross_entropy, "triton", _cross_entropy_objection, _CROSS_ENTROPY_DEVIATIONS),
    "sdpa": _Native(_sdpa, "math", _sdpa_objection, _SDPA_DEVIATIONS),
    "fused_matmul": _Native(_fused_matmul, "vendor"),
    "conv2d": _Native(_conv2d, "vendor", _convolution_objection),
    "conv2d_input_grad": _Native(_conv2d_input_grad, "vendor"),
    "conv2d_filter_grad": _Native(_conv2d_filter_grad, "vendor", _filter_grad_objection),
    "fused_conv2d": _Native(_fused_conv2d, "vendor", _convolution_objection),
    "graph_conv2d": _Native(_graph_conv2d, "vendor", _convolution_objection, _GRAPH_DEVIATIONS),
    "scaled_mm": _Native(_scaled_mm, "triton", _scaled_mm_objection),
}
