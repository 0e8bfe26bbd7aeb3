"""Run a vmap over convolutions as one convolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opbench.ops.common.batching import batch_first, sample_shape
from opbench.ops.convolution.geometry import geometry, require_bias, require_broadcast


class Folding:
    """Folds a vmap's samples into the batch if they share filters and bias, and otherwise into groups."""

    def __init__(
        self, size: int, x: Tensor, weight: Tensor, bias: Tensor | None, dims: Sequence[Any], window: Any
    ) -> None:
        """`dims` are those of `x`, `weight` and `bias`."""
        x_dim, weight_dim, bias_dim = dims
        self._size = size
        self._sizes = sizes = geometry(sample_shape(x, x_dim), sample_shape(weight, weight_dim), *window)
        require_bias(None if bias is None else sample_shape(bias, bias_dim), sizes)
        self._axis = 0 if weight_dim is None and bias_dim is None else 1
        self.x = self._folded(batch_first(x, x_dim, size))
        self.weight, self.bias, self.window = weight, bias, sizes.window
        if self._axis:
            self.weight = batch_first(weight, weight_dim, size).flatten(0, 1)
            self.bias = None if bias is None else batch_first(bias, bias_dim, size).flatten()
            self.window = (*sizes.window[:3], sizes.groups * size)

    def operand(self, name: str, tensor: Tensor, dim: int | None) -> Tensor:
        """Fold an operand that broadcasts to a sample's result."""
        shape = sample_shape(tensor, dim)
        require_broadcast(name, shape, self._sizes)
        samples = batch_first(tensor, dim, self._size).reshape(self._size, *[1] * (4 - len(shape)), *shape)
        return self._folded(samples.expand(self._size, *self._sizes.result[:2], -1, -1))

    def unfolded(self, result: Tensor) -> tuple[Tensor, int]:
        return result.unflatten(self._axis, (self._size, self._sizes.result[self._axis])), self._axis

    def _folded(self, samples: Tensor) -> Tensor:
        return samples.movedim(0, self._axis).flatten(self._axis, self._axis + 1)
