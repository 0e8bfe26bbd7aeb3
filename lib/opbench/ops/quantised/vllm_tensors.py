"""Tensors as vLLM's kernels need them. Most read raw memory, and check neither strides nor alignment."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opbench._compat.dispatcher import write_count
from opbench.ops.common.gpu import ACCESS_BYTES
from opbench.ops.quantised.formats import PackedWeight

T = TypeVar("T")

HALVES = (torch.float16, torch.bfloat16)
_repacked = WeakIdKeyDictionary()  # qweight -> {repacking: (stamp, the other parts, result)}


def dense(tensor: Tensor) -> Tensor:
    """Make a tensor row-major and aligned. Copies only if it must."""
    if tensor.is_contiguous() and tensor.data_ptr() % ACCESS_BYTES == 0:
        return tensor.view(-1).view(tensor.shape)  # a dimension of 1 may have had any stride
    return tensor.clone(memory_format=torch.contiguous_format)


def gpu_of(tensor: Tensor) -> tuple[int, int]:
    """Return its GPU's compute capability, as 90 for 9.0, and number of multiprocessors."""
    card = torch.cuda.get_device_properties(tensor.device)
    return 10 * card.major + card.minor, card.multi_processor_count


def too_large(*counts: int) -> str | None:
    return "vLLM's kernels index with 32 bits" if max(counts) >= 2**31 else None


def repacked(repack: Callable[[PackedWeight], T], packed: PackedWeight) -> T:
    """`repack(packed)`, kept while `qweight` lives and no part is written to, as a server does at load time.

    The result must not refer to `qweight`, or it would keep it alive.
    """
    tensors = packed.tensors
    if any(tensor.is_inference() for tensor in tensors):  # these do not count their writes
        return repack(packed)
    stamp = packed.scheme, [(id(t), t.data_ptr(), write_count(t), t.shape, t.stride()) for t in tensors]
    kept: dict[Any, tuple[Any, Any, T]] = _repacked.setdefault(packed.qweight, {})
    if repack not in kept or kept[repack][0] != stamp:
        kept[repack] = stamp, tensors[1:], repack(packed)  # held, so that their ids are not used again
    return kept[repack][2]
