"""Building blocks for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def indices(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices in block number `block`. They are 64-bit, as a tensor can pass 2^31 elements."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
