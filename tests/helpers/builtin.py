"""The built-in ops by what tests can assume of them.

A new op is in `ALL_OPS`, and so gets the generic tests. The other lists promise more than an op declares,
so it joins one only by being named there.
"""

import pytest

from opbench import ops

ALL_OPS = [getattr(ops, name) for name in ops.__all__]
# Their first two arguments are floating-point tensors, and they have a batch rule.
ROW_OPS = [ops.add_rmsnorm, ops.layernorm, ops.m_rope, ops.rmsnorm, ops.rope, ops.silu_and_mul]
# Their second argument holds integers.
INDEXED_OPS = [ops.cross_entropy, ops.permute, ops.rot_pos_emb, ops.unpermute]
INDEX_OPS = [ops.get_rope_index, ops.get_rope_index_spatial, ops.get_window_index]
# Those with C++ kernels.
MEMORY_BOUND_OPS = [*ROW_OPS, *INDEXED_OPS, *INDEX_OPS]


def each_of(chosen, slow=()):
    """Parametrizes `op`."""
    cases = [pytest.param(op, id=op.name, marks=[pytest.mark.slow] * (op in slow)) for op in chosen]
    return pytest.mark.parametrize("op", cases)
