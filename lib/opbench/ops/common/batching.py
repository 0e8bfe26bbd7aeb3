"""Helpers for batch rules, which fold the batch into a leading dimension, so that ranks stay usual."""

from torch import Size, Tensor


def batch_first(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """Move the batch to the first dimension. A tensor that has none is repeated, as a view."""
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def sample_shape(tensor: Tensor, dim: int | None) -> Size:
    return tensor.shape if dim is None else tensor.shape[:dim] + tensor.shape[dim + 1 :]


def fold_rows(batch: Tensor) -> Tensor:
    """Merges the batch with the dimension after it, unless that is the last."""
    return batch.flatten(0, 1) if batch.ndim > 2 else batch


def aligned(tensor: Tensor, dim: int | None, shape: Size) -> Tensor:
    """Reshape a tensor to broadcast against a batch of samples of this shape."""
    if dim is None:
        return tensor
    tensor = tensor.movedim(dim, 0)
    return tensor.reshape(tensor.shape[0], *[1] * (len(shape) + 1 - tensor.ndim), *tensor.shape[1:])
