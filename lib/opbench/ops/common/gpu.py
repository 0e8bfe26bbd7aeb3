"""Launch geometry for GPU kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from opbench.ops.common.arguments import DTYPE_PAIRS, FLOATS

ACCESS_BYTES = 16  # the widest load or store of one thread
MAX_BLOCKS = 2**31 - 1
WARP = 32


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def widths(dtype: torch.dtype) -> tuple[int, int]:
    """The elements per access that kernels are built for: 128 bits, and one element."""
    return ACCESS_BYTES // dtype.itemsize, 1


DTYPE_AND_WIDTH = [(dtype, width) for dtype in FLOATS for width in widths(dtype)]
DTYPES_AND_WIDTH = [(dtype, other, width) for dtype, other in DTYPE_PAIRS for width in widths(dtype)]


def access_width(dtype: torch.dtype, tensors: Iterable[Tensor | None], sizes: Iterable[int]) -> int:
    """The wider of `widths` if every address, and every size or stride in elements, allows it."""
    wide, narrow = widths(dtype)
    misaligned = any(tensor is not None and tensor.data_ptr() % ACCESS_BYTES for tensor in tensors)
    return narrow if misaligned or any(size % wide for size in sizes) else wide


def block_size(items: int, limit: int = 256) -> int:
    """Whole warps, enough for one item a thread up to `limit`."""
    return min(limit, WARP * max(1, ceil_div(items, WARP)))


def resident_blocks(tensor: Tensor) -> int:
    """Enough blocks to fill the device, for kernels whose blocks loop over the work."""
    if not tensor.is_cuda:
        return 3  # emulated: so few that small inputs take the loop too
    return 4 * torch.cuda.get_device_properties(tensor.device).multi_processor_count


def one_thread_each(items: int) -> dict[str, int]:
    """A grid and a block, for kernels that loop if the grid cannot be that large."""
    threads = block_size(items)
    return {"grid": min(ceil_div(items, threads), MAX_BLOCKS), "block": threads}
