"""RoPE and M-RoPE in Triton. A row is one head of one token; the first programs take q's, the rest k's."""

import math

import triton
import triton.language as tl
from torch import Tensor

from opbench.ops.common import gpu
from opbench.ops.common.triton_blocks import indices, load_float32
from opbench.ops.common.triton_launch import launch, tile
from opbench.ops.positions.rope_host import Layout


@triton.jit
def rotate_rows(  # type: ignore[no-untyped-def]
    x_rows, out_rows, cos_rows, sin_rows, in_rows, axis_stride, direction,
    PAIRS: tl.constexpr, SECOND_AXIS: tl.constexpr, THIRD_AXIS: tl.constexpr,
    INTERLEAVE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    for start in range(0, PAIRS, BLOCK_PAIRS):
        pair = start + tl.arange(0, BLOCK_PAIRS)[None, :]
        mask = in_rows & (pair < PAIRS)
        angle = pair
        if SECOND_AXIS < PAIRS:
            angle = (
                pair + ((pair >= SECOND_AXIS).to(tl.int64) + (pair >= THIRD_AXIS).to(tl.int64)) * axis_stride
            )
        cos = load_float32(cos_rows + angle, mask)
        sin = load_float32(sin_rows + angle, mask) * direction
        if INTERLEAVE:
            # Load neighbours together and part them in registers: a stride of 2 would not vectorise.
            col = 2 * start + tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
            both = in_rows & (col < 2 * PAIRS)
            a, b = tl.split(tl.reshape(load_float32(x_rows + col, both), (BLOCK_ROWS, BLOCK_PAIRS, 2)))
            rotated = tl.join(a * cos - b * sin, b * cos + a * sin)
            tl.store(out_rows + col, tl.reshape(rotated, (BLOCK_ROWS, 2 * BLOCK_PAIRS)), both)
        else:
            a = load_float32(x_rows + pair, mask)
            b = load_float32(x_rows + PAIRS + pair, mask)
            tl.store(out_rows + pair, a * cos - b * sin, mask)
            tl.store(out_rows + PAIRS + pair, b * cos + a * sin, mask)


@triton.jit
def rope_block(  # type: ignore[no-untyped-def]
    block, x_ptr, out_ptr, cos_ptr, sin_ptr, batch, seq, batch_stride, seq_stride, head_stride,
    angle_batch_stride, angle_seq_stride, angle_axis_stride, direction,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    SECOND_AXIS: tl.constexpr, THIRD_AXIS: tl.constexpr, INTERLEAVE: tl.constexpr,
    ANGLE_UNIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    row = indices(block, BLOCK_ROWS)[:, None]
    token = row // HEADS
    b, s = token // seq, token % seq
    x_rows = x_ptr + b * batch_stride + s * seq_stride + row % HEADS * head_stride
    out_rows = out_ptr + row * HEAD_DIM
    if PAIRS > 0:
        angles = (b * angle_batch_stride + s * angle_seq_stride) * ANGLE_UNIT
        axis_stride = tl.cast(angle_axis_stride, tl.int64) * ANGLE_UNIT
        rotate_rows(
            x_rows, out_rows, cos_ptr + angles, sin_ptr + angles, b < batch, axis_stride,
            direction, PAIRS, SECOND_AXIS, THIRD_AXIS, INTERLEAVE, BLOCK_ROWS, BLOCK_PAIRS,
        )  # fmt: skip
    for start in range(2 * PAIRS, HEAD_DIM, 2 * BLOCK_PAIRS):
        col = start + tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
        mask = (b < batch) & (col < HEAD_DIM)
        tl.store(out_rows + col, tl.load(x_rows + col, mask), mask)


@triton.jit(do_not_specialize=["q_blocks", "batch", "seq"])
def rope(  # type: ignore[no-untyped-def]
    q_ptr, k_ptr, cos_ptr, sin_ptr, q_out_ptr, k_out_ptr, batch, seq,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    SECOND_AXIS: tl.constexpr, THIRD_AXIS: tl.constexpr,
    q_batch_stride, q_seq_stride, q_head_stride, k_batch_stride, k_seq_stride, k_head_stride,
    angle_batch_stride, angle_seq_stride, angle_axis_stride, direction, q_blocks,
    INTERLEAVE: tl.constexpr, ANGLE_UNIT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    if block < q_blocks:
        rope_block(
            block, q_ptr, q_out_ptr, cos_ptr, sin_ptr, batch, seq,
            q_batch_stride, q_seq_stride, q_head_stride, angle_batch_stride, angle_seq_stride,
            angle_axis_stride, direction, Q_HEADS, HEAD_DIM, PAIRS, SECOND_AXIS, THIRD_AXIS,
            INTERLEAVE, ANGLE_UNIT, BLOCK_ROWS, BLOCK_PAIRS,
        )  # fmt: skip
    else:
        rope_block(
            block - q_blocks, k_ptr, k_out_ptr, cos_ptr, sin_ptr, batch, seq,
            k_batch_stride, k_seq_stride, k_head_stride, angle_batch_stride, angle_seq_stride,
            angle_axis_stride, direction, K_HEADS, HEAD_DIM, PAIRS, SECOND_AXIS, THIRD_AXIS,
            INTERLEAVE, ANGLE_UNIT, BLOCK_ROWS, BLOCK_PAIRS,
        )  # fmt: skip


def rotate(tensors: tuple[Tensor, ...], layout: Layout, interleave: bool, direction: float) -> None:
    shape = tile(max(2, 2 * layout.pairs or layout.head_dim))
    q_blocks, k_blocks = (
        gpu.ceil_div(layout.batch * layout.seq * heads, shape["BLOCK_ROWS"])
        for heads in (layout.q_heads, layout.k_heads)
    )
    # Triton sees only multiples of 16 as aligned. Counting in fours lets 40 angles a token load 128 bits too.
    unit = math.gcd(4, layout.angle_batch_stride, layout.angle_seq_stride, layout.angle_axis_stride)
    layout = layout._replace(
        angle_batch_stride=layout.angle_batch_stride // unit,
        angle_seq_stride=layout.angle_seq_stride // unit,
        angle_axis_stride=layout.angle_axis_stride // unit,
        # A tensor with no heads gets no programs, but its branch must not divide by a constant zero.
        q_heads=max(1, layout.q_heads),
        k_heads=max(1, layout.k_heads),
    )
    args = (*tensors, *layout, direction, q_blocks, interleave, unit)
    launch(rope, q_blocks + k_blocks, *args, shape["BLOCK_ROWS"], shape["BLOCK_COLS"] // 2)
