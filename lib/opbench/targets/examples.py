"""Example arguments, standing in for an input factory. They have no dimensions, so no probe resizes them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opbench.targets.arguments import is_real
from opbench.targets.keywords import Call, require_readable
from opbench.targets.objects import held_tensors, map_held


class Examples:
    def __init__(self, args: Tensor | Sequence[Any] | Mapping[str, Any], reference: Any = None) -> None:
        """With a `reference`, raises UsageError for keywords that it does not take."""
        given = (args,) if isinstance(args, Tensor) else args if isinstance(args, Mapping) else tuple(args)
        if reference is not None:
            require_readable(given, reference)
        self.args = map_held(
            _once_each(Tensor.detach), Call((), dict(given)) if isinstance(given, Mapping) else given
        )
        tensors = held_tensors(self.args)
        reals = [tensor for tensor in tensors if is_real(tensor)]
        # The first one's, so that a float32 weight beside a bfloat16 input stays as it is in any dtype.
        self.dtype = (reals or tensors)[0].dtype if tensors else torch.float32
        self.device = next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")

    def __call__(self, dtype: torch.dtype, device: str) -> tuple[Any, ...]:
        """Copies of the examples in this dtype and on this device."""
        if dtype != self.dtype and not (self.dtype.is_floating_point and dtype.is_floating_point):
            raise ValueError(f"examples in {self.dtype} cannot stand for {dtype}")

        def copy(memory: Tensor, tensor: Tensor) -> Tensor:
            stays = tensor.is_cpu and self.device != "cpu"  # such as lengths, beside GPU tensors
            return memory.to(
                "cpu" if stays else device, dtype if tensor.dtype == self.dtype else None, copy=True
            )

        return map_held(_keeping_layout(copy), self.args)


def varied(args: Sequence[Any], pinned: Collection[int]) -> tuple[Any, ...]:
    """The arguments with other values, which expose a cached answer. Those at the `pinned` positions stay.

    Nothing is known of the op's domain, so signs, order, ties, zeros, infinities and the peak are kept.
    """

    def bend(memory: Tensor, tensor: Tensor) -> Tensor:
        if not (is_real(tensor) and tensor.layout == torch.strided and tensor.numel()):
            return memory
        peak = tensor.abs().nan_to_num(0, 0, 0).max().float()
        factor = (memory.abs() / peak).nan_to_num(1).clamp(max=1) ** (0.2 + 0.3 * torch.rand(()).item())
        return (memory * factor).to(memory.dtype)

    change = _keeping_layout(bend)
    return tuple(arg if position in pinned else map_held(change, arg) for position, arg in enumerate(args))


def examples_behind(factory: Any) -> Examples | None:
    """The examples that a factory is, or that it adds a module's weights to."""
    inner = getattr(factory, "given", factory)
    return inner if isinstance(inner, Examples) else None


def _keeping_layout(change: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Applies `change(memory, tensor)` to all the memory under a tensor. Views of one memory stay so."""
    changed: dict[tuple[int, torch.dtype], Tensor] = {}

    def apply(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        if not (is_plain and tensor.numel()):
            return change(tensor, tensor)
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), tensor.dtype
        if key not in changed:
            changed[key] = change(tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0), tensor)
        return changed[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return _once_each(apply)


def _once_each(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`change`, such that a tensor which stands in two places still does."""
    made: dict[int, Tensor] = {}
    return lambda t: made[id(t)] if id(t) in made else made.setdefault(id(t), change(t))
