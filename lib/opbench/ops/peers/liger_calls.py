"""The built-in ops by Liger-Kernel, written against its release 0.8.7.

Liger saves memory by overwriting inputs and upstream gradients. Our ops may not, so where it has no switch
for that it gets copies, and its timings include them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from liger_kernel import ops as liger
from torch import Tensor

_ROUND_ONCE = "gemma"  # the mode that computes everything in float32


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return liger.LigerRMSNormFunction.apply(x, weight, float(eps), 0.0, _ROUND_ONCE, False)


def add_rmsnorm(residual: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    normed, total = liger.LigerFusedAddRMSNormFunction.apply(
        x, residual, weight, float(eps), 0.0, _ROUND_ONCE, False
    )
    return total, normed


def layernorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    bias = torch.zeros_like(weight) if bias is None else bias
    return liger.LigerLayerNormFunction.apply(x, weight, bias, float(eps))


def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return liger.swiglu.LigerFusedGateUpSiLUMulFunction.apply(gate, False)
    if not _is_trained(gate, up):
        return liger.LigerSiLUMulFunction.apply(gate, up)
    result = liger.LigerSiLUMulFunction.apply(_copy(gate), _copy(up))
    passes = itertools.count()

    def refuse_a_second_pass(upstream: Any) -> None:
        if next(passes):
            raise RuntimeError(
                "Liger's SwiGLU writes its gradients over its inputs, so backward can run only once"
            )

    result.grad_fn.register_prehook(refuse_a_second_pass)
    return result


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleave: bool = False) -> tuple[Tensor, Tensor]:
    cos, sin = (t.expand(*t.shape[:-2], q.shape[1], -1) for t in (cos, sin))
    return _rotated(liger.LigerRopeFunction.apply, q, k, cos, sin, None, 1, 2 * cos.shape[-1])


def m_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int]
) -> tuple[Tensor, Tensor]:
    cos, sin = (t.expand(3, *q.shape[:2], -1).repeat(1, 1, 1, 2) for t in (cos, sin))
    return _rotated(liger.LigerQwen2VLMRopeFunction.apply, q, k, cos, sin, mrope_section)


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    # Its forward writes the gradient over the logits whenever they require one.
    rows = _copy(rows) if _is_trained(rows) else rows.detach()
    labels = target.long().flatten()
    loss = liger.LigerCrossEntropyFunction.apply(rows, labels, None, ignore_index, 0.0, 0.0, reduction)[0]
    return (loss.view(target.shape) if reduction == "none" else loss).to(logits.dtype)


def _rotated(rotate: Callable[..., Any], q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Liger takes (batch, heads, seq, head_dim), and rotates in place both ways."""
    results = rotate(_copy(q).transpose(1, 2), _copy(k).transpose(1, 2), *rest)
    q, k = (result.transpose(1, 2) for result in results)
    for result in (q, k):
        if result.requires_grad:
            result.register_hook(lambda gradient: None if gradient is None else _copy(gradient))
    return q, k


def _is_trained(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
