"""Cross entropy: the op, its inputs and its backends."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench.dispatch import op
from opbench.ops.common.arguments import is_trained, require_floating, require_sizes, widened
from opbench.ops.common.backends import register_backends, register_liger, register_native
from opbench.ops.common.batching import batch_first
from opbench.ops.common.layout import as_matrix, contiguous_copy
from opbench.ops.loss.cross_entropy_host import accepts, gradient, malformed, run, run_for_training

_MOST_ROWS = 4096  # times a loss of 16 is the end of float16's range
_NATIVE_DEVIATIONS = dict.fromkeys(
    ("shape.odd", "shape.block", "shape.long", "shape.mixed", "shape.given"),
    "a 16-bit mean's backward rounds 1 / rows, which biases every gradient alike",
)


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
    """Count the logits of the rows that are not ignored, since only those must be read."""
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
    loss = functional.cross_entropy(rows, labels, ignore_index=ignore_index, reduction=reduction)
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


def _native(logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    if logits.ndim != 2:  # PyTorch takes the classes from the second dimension
        loss = _native(as_matrix(logits), target.flatten(), ignore_index, reduction)
        return loss.view(target.shape) if reduction == "none" else loss
    return functional.cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction=reduction)


def _native_objection(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> str | None:
    is_half_on_cpu = logits.is_cpu and logits.dtype is torch.float16
    if is_half_on_cpu and reduction == "mean" and target.numel() > _MOST_ROWS:
        return f"on the CPU, a float16 sum of more than {_MOST_ROWS} losses can overflow before it is divided"
    return None


_LIGER_CALLS = {
    "LigerCrossEntropyFunction": (
        "_input target weight ignore_index lse_square_scale label_smoothing reduction"
    )
}


def _liger(
    liger: Any, logits: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    # Its forward writes the gradient over the logits whenever they require one.
    rows = contiguous_copy(rows) if is_trained(rows) else rows.detach()
    labels = target.long().flatten()
    loss = liger.LigerCrossEntropyFunction.apply(rows, labels, None, ignore_index, 0.0, 0.0, reduction)[0]
    return (loss.view(target.shape) if reduction == "none" else loss).to(logits.dtype)


register_backends(cross_entropy, "cross_entropy", run, accepts, gradient, run_for_training, ("triton", "cpp"))
register_liger(cross_entropy, _liger, accepts, calls=_LIGER_CALLS)
register_native(cross_entropy, _native, accepts, _native_objection, _NATIVE_DEVIATIONS)
