"""PyTorch's own attention kernels as backends. Each runs the kernel that it names, or declines."""

import functools
import math
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from opbench._compat import dispatcher, why_missing
from opbench.dispatch import OpsProxy
from opbench.dispatch.devices import virtual_device
from opbench.executors import Unavailable
from opbench.ops.attention.shapes import require_valid
from opbench.ops.common.arguments import is_trained, unreadable
from opbench.ops.common.backends import register_native
from opbench.ops.common.gpu import ACCESS_BYTES, ceil_div
from opbench.ops.common.layout import contiguous_copy
from opbench.ops.common.products import MOST_TERMS, objection, unlike, without_autocast

_FUSED = {
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
}
# Both come with the online softmax, which all the fused kernels use.
_DEVIATIONS = {
    "values.nan": "a query whose scores are all NaN may count as masked, and give zeros",
    "values.huge": "backward takes the weights from a float32 log-sum-exp, too coarse for huge scores",
}
_NATIVE_DEVIATIONS = _DEVIATIONS | {"values.nan": "on the CPU, a query whose scores are all NaN gives zeros"}

_switches = threading.RLock()  # PyTorch's switches for its GPU kernels belong to the whole process


def register(proxy: OpsProxy) -> None:
    for name in (*_FUSED, "math"):
        proxy.register_lazy(
            name,
            functools.partial(_load, name),
            checker=functools.partial(accepts, name),
            static_checker=name != "cudnn",  # whose answer follows deterministic mode
            devices={"flash": ("cpu", "cuda"), "math": None}.get(name, "cuda"),
            deviations=_DEVIATIONS if name in _FUSED else None,
        )


def register_default(proxy: OpsProxy) -> None:
    """Register `F.scaled_dot_product_attention`, which picks its own kernel, as `torch_native`."""
    checker = functools.partial(accepts, "torch_native")
    register_native(proxy, _native, checker, _native_objection, _NATIVE_DEVIATIONS)


def _load(name: str) -> Callable[..., Tensor]:
    if name in ("efficient", "cudnn") and not torch.cuda.is_available():
        raise Unavailable("PyTorch has this kernel for CUDA devices only")
    if name == "cudnn" and not virtual_device():
        if not torch.backends.cudnn.is_available():
            raise Unavailable("this build of PyTorch has no cuDNN")
        if all(
            torch.cuda.get_device_capability(index) < (8, 0) for index in range(torch.cuda.device_count())
        ):
            raise Unavailable("cuDNN's attention needs compute capability 8.0")
    return functools.partial(run, name)


def accepts(
    name: str, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, scale: Any
) -> bool | str:
    additive = attn_mask if isinstance(attn_mask, Tensor) and attn_mask.dtype is not torch.bool else None
    if reason := unlike(query, key, value) or (additive is not None and unreadable(additive)):
        return reason
    if reason := objection(require_valid, query, key, value, attn_mask, is_causal):
        return reason
    if additive is not None and additive.dtype is not query.dtype:
        return f"attn_mask must be boolean or {query.dtype}, not {additive.dtype}"
    if not (query.numel() and value.numel()):
        return "needs tensors that are not empty"
    if scale is not None and not (isinstance(scale, (int, float)) and scale > 0):
        return f"needs a positive scale, not {scale!r}"  # the kernels scale after they mask
    if name not in _FUSED:
        return name != "math" or why_missing(dispatcher.math_attention) or True
    if query.is_cuda and virtual_device():
        return "the virtual GPU has none of PyTorch's fused attention kernels"
    if query.is_cuda:
        calls = gpu_calls(name, *_for_fused(name, query, key, value, attn_mask), is_causal)
        return next(filter(None, (gpu_objection(name, *call) for call in calls)), True)
    if value.shape[3] != query.shape[3]:
        return "on the CPU it needs one head_dim for query, key and value"
    if additive is not None and additive.requires_grad and torch.is_grad_enabled():
        return "it has no gradient for attn_mask"
    return why_missing(dispatcher.cpu_flash_attention) or True


def gpu_calls(
    name: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> list[tuple[Tensor, Tensor, Tensor, Tensor | None, bool]]:
    """The arguments of the kernel's calls, for consecutive queries. Flash is causal only on a square."""
    seq, kv_seq = query.shape[2], key.shape[2]
    if name != "flash" or not is_causal or seq == kv_seq:
        return [(query, key, value, mask, is_causal)]
    if seq < kv_seq:  # no query attends to the later keys
        return [(query, key[:, :, :seq], value[:, :, :seq], None, True)]
    # The later queries attend to every key.
    return [(query[:, :, :kv_seq], key, value, None, True), (query[:, :, kv_seq:], key, value, None, False)]


def gpu_objection(name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool) -> str:
    """PyTorch's reasons for not running this kernel, which it gives only as warnings."""
    can_use = _FUSED[name][1]
    call = cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, query.shape[1] != key.shape[1])
    with _switches:
        if can_use(call):
            return ""
        with warnings.catch_warnings(record=True, action="always") as said:
            can_use(call, True)
    reasons = [re.sub(r"\s*\(Triggered internally.*", "", str(each.message)) for each in said or ()]
    return " ".join(reasons) or "PyTorch cannot run it on these arguments"


def run(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    with without_autocast(query):
        if name == "math":
            return dispatcher.math_attention(
                query, key, value, _additive(attn_mask, query), 0.0, is_causal, scale=scale, enable_gqa=True
            )[0]
        query, key, value, mask = _for_fused(name, query, key, value, attn_mask)
        if query.is_cuda:
            calls = gpu_calls(name, query, key, value, mask, is_causal)
            results = [forced(name, *call, scale) for call in calls]
            return results[0] if len(results) == 1 else torch.cat(results, dim=2)
        return dispatcher.cpu_flash_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[
            0
        ]


def forced(
    name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: float | None
) -> Tensor:
    """Run one GPU kernel through the public function, which pads heads and masks as that kernel needs."""
    with _switches, sdpa_kernel(_FUSED[name][0]):
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
    if result.requires_grad:
        result.register_hook(_readable_gradient)
    return result


def _native(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, scale: Any) -> Tensor:
    if query.is_cuda:  # PyTorch would hand its fused kernels rows that they cannot read
        query, key, value = (t if rows_are_aligned(t) else contiguous_copy(t) for t in (query, key, value))
    if attn_mask is not None and attn_mask.ndim < 2:
        attn_mask = attn_mask.expand(query.shape[2], key.shape[2])
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


def _native_objection(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> str | None:
    if not _trains_in_16_bits_on_the_cpu(key, value):
        return None
    # A key's gradient gets a term from each block of queries, in each head that shares it.
    seq = query.shape[2]
    blocks = ceil_div(seq, 256 if seq >= 768 else 64 if seq >= 192 else 32)
    if (terms := blocks * query.shape[1] // key.shape[1]) > MOST_TERMS:
        return f"on the CPU, it adds up a group's gradients in 16 bits: too coarse for {terms} terms"
    return None


def _trains_in_16_bits_on_the_cpu(key: Tensor, value: Tensor) -> bool:
    return key.is_cpu and key.itemsize == 2 and is_trained(key, value)


def _for_fused(
    name: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Copy what a fused kernel cannot read in place. That costs less than attention without such a kernel."""
    if (group := query.shape[1] // key.shape[1]) > 1 and not _shares_heads(name, key, value):
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if (mask := _additive(mask, query)) is not None:
        mask = mask if torch.is_grad_enabled() else mask.detach()
        mask = _readable(mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, key.shape[2]))
    return _readable(query), _readable(key), _readable(value), mask


def _shares_heads(name: str, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel is given grouped heads as they are."""
    # The CPU's backward would add up a group's gradients in 16 bits.
    return name != "efficient" and not _trains_in_16_bits_on_the_cpu(key, value)


def _readable(tensor: Tensor) -> Tensor:
    if tensor.stride(3) == 1 and (tensor.is_cpu or rows_are_aligned(tensor)):
        return tensor
    return contiguous_copy(tensor)


def _readable_gradient(upstream: Tensor | None) -> Tensor | None:
    """Copy an upstream gradient that the backward kernels cannot read in place."""
    return upstream if upstream is None or unreadable(upstream) else _readable(upstream)


def rows_are_aligned(tensor: Tensor) -> bool:
    """Whether every row starts on 16 bytes. Rows of an odd length need not, since PyTorch pads them."""
    step = ACCESS_BYTES // tensor.itemsize
    strides = () if tensor.shape[3] % step else tensor.stride()[:3]
    return tensor.data_ptr() % ACCESS_BYTES == 0 and all(stride % step == 0 for stride in strides)


def _additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return query.new_full(mask.shape, -math.inf).masked_fill_(mask, 0.0)
