"""Cross entropy: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor

from opbench.dispatch import op
from opbench.ops.common.arguments import require_floating, require_sizes, widened
from opbench.ops.common.backends import register_backends
from opbench.ops.common.batching import batch_first
from opbench.ops.loss import cross_entropy_fused
from opbench.ops.loss.cross_entropy_fused import malformed


def inputs(
    dtype: torch.dtype, device: str, rows: int = 8, classes: int = 256, reduction: str = "mean"
) -> tuple[Tensor, Tensor, int, str]:
    """Every eighth label is ignored. Under "sum", it is by a number that is a class too."""
    require_floating(dtype)
    require_sizes(rows=rows, classes=classes)
    if not classes:
        raise ValueError("classes must be positive")
    target, ignore_index = torch.randint(classes, (rows,), device=device), 0 if reduction == "sum" else -100
    target[3::8] = ignore_index
    return 2 * torch.randn(rows, classes, dtype=dtype, device=device), target, ignore_index, reduction


def flops(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> int:
    return 4 * _counted(logits, target, ignore_index)


def bytes_moved(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> int:
    results = target.numel() if reduction == "none" else 1
    return (_counted(logits, target, ignore_index) + results) * logits.itemsize + target.nbytes


def _counted(logits: Tensor, target: Tensor, ignore_index: int) -> int:
    """An ignored row need not be read."""
    return int((target != ignore_index).sum()) * logits.shape[-1]


@op(
    inputs=inputs,
    variants={"reduction": ["mean", "sum", "none"]},
    flops=flops,
    bytes_moved=bytes_moved,
    external_accel="cross_entropy",
)
def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-softmax of `logits`, (..., classes), at the classes in `target`, (...).

    Rows whose target is `ignore_index` have no loss, and do not count in the mean. The result has the
    dtype of `logits`.
    """
    if reason := malformed(logits.shape, target.shape, target.dtype, ignore_index, reduction):
        raise ValueError(reason)
    rows, labels = widened(logits).reshape(-1, logits.shape[-1]), target.long().flatten()
    loss = torch.nn.functional.cross_entropy(rows, labels, ignore_index=ignore_index, reduction=reduction)
    return (loss.view(target.shape) if reduction == "none" else loss).to(logits.dtype)


@cross_entropy.register_batch_rule
def _batched(
    info: Any, in_dims: Any, logits: Tensor, target: Tensor, ignore_index: int, reduction: str
) -> tuple[Tensor, int]:
    size = info.batch_size
    logits, target = batch_first(logits, in_dims[0], size), batch_first(target, in_dims[1], size)
    if reason := malformed(logits.shape[1:], target.shape[1:], target.dtype, ignore_index, reduction):
        raise ValueError(reason)
    if reduction == "none":
        return cross_entropy(logits, target, ignore_index, "none"), 0
    # In float32, so that each sample's loss is rounded once.
    shape = (size, target.shape[1:].numel())
    loss = cross_entropy(widened(logits), target, ignore_index, "none").reshape(shape).sum(1)
    if reduction == "mean":
        loss = loss / (target != ignore_index).reshape(shape).sum(1)
    return loss.to(logits.dtype), 0


register_backends(
    cross_entropy,
    "opbench.ops.loss.cross_entropy",
    cross_entropy_fused.run,
    cross_entropy_fused.accepts,
    backends=("triton", "cpp"),
)
